// Classes down, clusters across. Clusters follow their most frequent class, so that agreement is a diagonal.
const MOST_TABLE_ROWS = 40;
const MOST_TABLE_COLUMNS = 30;

function showConfusion() {
  const classSizes = new Map();
  const counts = new Map(); // by group, then by class
  for (const [label, number, images] of data.confusion) {
    const column = counts.get(groupOf[number]) ?? new Map();
    counts.set(groupOf[number], column.set(label, (column.get(label) ?? 0) + images));
    classSizes.set(label, (classSizes.get(label) ?? 0) + images);
  }
  const down = [...classSizes.keys()];
  const across = groups.filter((group) => counts.has(group)).sort((a, b) => a.label - b.label);
  const fits = down.length <= MOST_TABLE_ROWS && across.length <= MOST_TABLE_COLUMNS;
  $("confusion").replaceChildren(...(fits ? confusionTable : confusionPicture)(down, across, counts, classSizes));
}

function confusionTable(down, across, counts, classSizes) {
  const cell = (label, group) => {
    const images = counts.get(group).get(label);
    if (!images) return make("td", "");
    const strength = Math.sqrt(images / classSizes.get(label));
    return styled(make("td", "", count(images)), {
      background: `color-mix(in srgb, var(--accent) ${100 * strength}%, var(--page))`,
      color: strength > 0.7 ? "var(--panel)" : "",
    });
  };
  const heading = ({ number }) => make("th", "", chip(number), make("span", "name", names[number]));
  const head = make("tr", "", make("th", "soft", "label ↓  cluster →"), ...across.map(heading));
  const rows = down.map((label) => make("tr", "", make("th", "", make("span", "name", data.classes[label])), ...across.map((group) => cell(label, group))));
  const caption = `Each row is a label and each column a cluster. A cell counts the ${data.noun} that have both.`;
  return [make("p", "soft", caption), styled(make("table", "", head, ...rows), { minWidth: `${130 + 36 * across.length}px` })];
}

function confusionPicture(down, across, counts) {
  const canvas = Object.assign(make("canvas", ""), { width: across.length, height: down.length });
  const context = canvas.getContext("2d");
  const rowOf = new Map(down.map((label, row) => [label, row]));
  context.fillStyle = getComputedStyle(document.body).getPropertyValue("--accent");
  across.forEach((group, column) => {
    const sum = [...counts.get(group).values()].reduce((a, b) => a + b);
    for (const [label, images] of counts.get(group)) {
      context.globalAlpha = images / sum;
      context.fillRect(column, rowOf.get(label), 1, 1);
    }
  });
  canvas.onpointerleave = () => showTip();
  canvas.onpointermove = (event) => {
    const group = across[Math.floor((event.offsetX / canvas.clientWidth) * across.length)];
    const label = down[Math.floor((event.offsetY / canvas.clientHeight) * down.length)];
    if (group === undefined || label === undefined) return;
    showTip(event, `${data.classes[label]} in ${clusterText(group.number)}: ${count(counts.get(group).get(label) ?? 0)}`);
  };
  const caption = `${count(down.length)} labels down and ${count(across.length)} clusters across, shaded by the share of the cluster. Point at a cell for its count.`;
  return [make("p", "soft", caption), canvas];
}
