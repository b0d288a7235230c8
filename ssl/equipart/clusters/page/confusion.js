// Classes down, clusters across. Clusters follow their most frequent class, so that agreement is a diagonal.
const MOST_TABLE_ROWS = 40, MOST_TABLE_COLUMNS = 30;

function showConfusion() {
  const classSizes = new Map(), cells = new Map();
  for (const [label, number, images] of data.confusion) {
    classSizes.set(label, (classSizes.get(label) ?? 0) + images);
    cells.set(label * clusters.length + number, images);
  }
  const down = [...classSizes.keys()];
  const across = bySize.filter((number) => clusters[number].labelled).sort((a, b) => clusters[a].label - clusters[b].label);
  const images = (label, number) => cells.get(label * clusters.length + number) ?? 0;
  const fits = down.length <= MOST_TABLE_ROWS && across.length <= MOST_TABLE_COLUMNS;
  $("confusion").append(...(fits ? confusionTable : confusionPicture)(down, across, images, classSizes));
}

function confusionTable(down, across, images, classSizes) {
  const cell = (label, number) => {
    const strength = Math.sqrt(images(label, number) / classSizes.get(label));
    if (!strength) return make("td", "");
    return styled(make("td", "", count(images(label, number))), {
      background: `color-mix(in srgb, var(--accent) ${100 * strength}%, var(--page))`,
      color: strength > 0.7 ? "var(--panel)" : "",
    });
  };
  const head = make("tr", "", make("th", "soft", "cluster"), ...across.map((number) => make("th", "", chip(number))));
  const rows = down.map((label) => make("tr", "", make("th", "name", data.classes[label]), ...across.map((number) => cell(label, number))));
  return [make("table", "", head, ...rows)];
}

function confusionPicture(down, across, images) {
  const canvas = Object.assign(make("canvas", ""), { width: across.length, height: down.length });
  const context = canvas.getContext("2d");
  const places = (list) => new Map(list.map((value, index) => [value, index]));
  const rowOf = places(down), columnOf = places(across);
  context.fillStyle = getComputedStyle(document.body).getPropertyValue("--accent");
  for (const [label, number, some] of data.confusion) {
    context.globalAlpha = some / clusters[number].labelled;
    context.fillRect(columnOf.get(number), rowOf.get(label), 1, 1);
  }
  canvas.onpointerleave = (event) => showTip(event);
  canvas.onpointermove = (event) => {
    const number = across[Math.floor((event.offsetX / canvas.clientWidth) * across.length)];
    const label = down[Math.floor((event.offsetY / canvas.clientHeight) * down.length)];
    if (number === undefined || label === undefined) return;
    showTip(event, `${data.classes[label]} in cluster ${number}: ${count(images(label, number))}`);
  };
  const caption = `${count(down.length)} classes down and ${count(across.length)} clusters across, shaded by the share of the cluster. Point at a cell for its count.`;
  return [make("p", "soft", caption), canvas];
}

if ($("confusion")) showConfusion();
