// Thumbnails, and the dialog of one picture. A thumbnail holds the whole picture, stretched to a square.
const sheets = (pictures?.sheets ?? []).map((text) => {
  const bytes = atob(text);
  const array = new Uint8Array(bytes.length);
  for (let i = 0; i < bytes.length; i++) array[i] = bytes.charCodeAt(i);
  return Object.assign(new Image(), { src: URL.createObjectURL(new Blob([array], { type: "image/jpeg" })) });
});
const fileName = (id) => id.slice(id.lastIndexOf("/") + 1);
const shownName = (id) => (data.root ? fileName(id) : id);
const aspect = (item) => pictures.widths[item] / pictures.heights[item];

// The item's sheet, and the box there of the whole picture or of its central square.
function locate(item, isWhole) {
  const { columns, side } = pictures;
  const inner = side - 2; // One pixel is left off each edge, or scaling would blend in the next tile.
  const width = isWhole ? inner : inner / Math.max(1, aspect(item));
  const height = isWhole ? inner : inner * Math.min(1, aspect(item));
  const left = (item % columns) * side + (side - width) / 2;
  const top = (Math.floor(item / columns) % columns) * side + (side - height) / 2;
  return [sheets[Math.floor(item / columns ** 2)], left, top, width, height];
}

function sprite(className, item, isWhole) {
  const [sheet, left, top, width, height] = locate(item, isWhole);
  const whole = pictures.columns * pictures.side;
  return styled(make("span", className), {
    backgroundImage: `url(${sheet.src})`,
    backgroundSize: `${(100 * whole) / width}% ${(100 * whole) / height}%`,
    backgroundPosition: `${(100 * left) / (whole - width)}% ${(100 * top) / (whole - height)}%`,
  });
}

const tile = (item) => (pictures ? sprite("tile", item, false) : make("span", "tile name", items.id[item]));

// The whole picture, in a square frame.
function framed(item) {
  const size = { width: `${100 * Math.min(1, aspect(item))}%`, height: `${100 / Math.max(1, aspect(item))}%` };
  return make("span", "frame", styled(sprite("whole", item, true), size));
}

const describe = (item) => `${items.id[item]}\n${clusterText(items.cluster[item])}`;

// `entries` are [item, ...notes].
function figures(entries) {
  const list = entries.map(([item]) => item);
  return arrowKeys(make("div", "figures-grid", ...entries.map(([item, ...notes]) => {
    const caption = make("figcaption", "", make("span", "name", shownName(items.id[item])), ...notes.map((note) => make("span", "", note)));
    const figure = make("figure", "", ...(pictures ? [framed(item)] : []), caption);
    return Object.assign(button("plain", () => openItem(item, list), figure), { title: items.id[item] });
  })));
}

function originalOf(id) {
  if (!data.root) return null;
  // An id spells a byte that is not UTF-8 as \xe9.
  const encoded = id.split("/").map(encodeURIComponent).join("/").replace(/%5Cx([89a-f][0-9a-f])/g, "%$1");
  if (id.startsWith("/")) return { path: id, url: `file://${encoded}` };
  return { path: `${data.root.path}/${id}`, url: `${data.root.url}/${encoded}` };
}

// The thumbnail, and over it the original if that has more detail and the browser can reach and show it.
function stage(item, original) {
  const hasThumbnail = pictures && item !== undefined;
  const element = hasThumbnail ? framed(item) : make("span", "frame soft", "The report holds no thumbnail of this one.");
  const isSmall = hasThumbnail && Math.max(pictures.widths[item], pictures.heights[item]) <= pictures.side;
  if (original && !isSmall) {
    const image = Object.assign(new Image(), { alt: "", src: original.url });
    image.onload = () => element.replaceChildren(image);
  }
  return element;
}

// `item` is undefined for an image that the report knows only by name. `list` holds the items to step through.
function openPicture(id, number, item, list = []) {
  const original = originalOf(id);
  const facts = [[original ? "Path" : "Id", original?.path ?? id], ["Cluster", chip(number), ` ${names[number]}`]];
  if (item !== undefined) {
    facts.push(["Score", `${items.score[item].toFixed(3)}: how like the cluster's centre it is, up to 1`]);
    facts.push(["Outlier score", `${items.outlier[item].toFixed(3)}: above ${data.outlierThreshold.toFixed(3)}, it fits no cluster`]);
    if (clusters.length > 1) facts.push(["Next nearest", clusterText(items.rival[item])]);
    if (items.label[item] >= 0) facts.push(["Label", data.classes[items.label[item]]]);
  }
  const rows = facts.flatMap(([name, ...value]) => [make("dt", "", name), make("dd", "", ...value)]);

  const [previous, next] = [-1, 1].map((step) => list[list.indexOf(item) + step]);
  const stepper = (other, text) => Object.assign(button("", () => openItem(other, list), text), { disabled: other === undefined });
  const actions = make("div", "actions", button("", () => openCluster(number), "Show its cluster"));
  if (list.length > 1) actions.prepend(stepper(previous, "← Previous"), stepper(next, "Next →"));
  if (original) actions.append(Object.assign(make("a", "", "Open the original"), { href: original.url, target: "_blank" }));
  $("picture").onkeydown = (event) => {
    const other = { ArrowLeft: previous, ArrowRight: next }[event.key];
    if (other !== undefined) openItem(other, list);
  };
  const body = make("div", "viewer", ...(pictures ? [stage(item, original)] : []), make("div", "", make("dl", "", ...rows), actions));
  showDialog($("picture"), make("h2", "", shownName(id)), body);
}

const openItem = (item, list) => openPicture(items.id[item], items.cluster[item], item, list);
