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

// The style sheet draws the mark of a labelled picture.
function marked(element, item) {
  return live(element, () => {
    const label = labelOf(items.id[item]);
    if (label) element.dataset.label = label;
    else delete element.dataset.label;
  });
}

const tile = (item) => marked(pictures ? sprite("tile", item, false) : make("span", "tile name", items.id[item]), item);

// The whole picture, in a square frame.
function framed(item) {
  const size = { width: `${100 * Math.min(1, aspect(item))}%`, height: `${100 / Math.max(1, aspect(item))}%` };
  return marked(make("span", "frame", styled(sprite("whole", item, true), size)), item);
}

const describe = (item) => `${items.id[item]}\n${clusterText(items.cluster[item])}`;

// `entries` are [item, ...notes]. Files of one name are shown with their folders.
function figures(entries) {
  const list = entries.map(([item]) => item);
  const short = list.map((item) => shownName(items.id[item]));
  return arrowKeys(make("div", "figures-grid", ...entries.map(([item, ...notes], index) => {
    const text = short.indexOf(short[index]) === short.lastIndexOf(short[index]) ? short[index] : items.id[item];
    const name = make("span", "name", ...text.split(/(?<=\/)/).flatMap((part) => [part, make("wbr", "")]));
    const caption = make("figcaption", "", pictures ? name : marked(name, item), ...notes.map((note) => make("span", "", note)));
    const figure = make("figure", "", ...(pictures ? [framed(item)] : []), caption);
    return keyed(Object.assign(button("plain", () => openItem(item, list), figure), { title: items.id[item] }), `item${item}`);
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

function verdict(item) {
  let text = items.isOutlier[item] ? "Yes: it fits no cluster." : "No: it fits its cluster.";
  if (items.cluster[item] < NO_CLUSTER) text = `${items.isOutlier[item] ? "Yes, and" : "Not alone, but"} it is one of a group that fits no cluster.`;
  if (items.isOutlier[item] && data.defects[item]) return `Yes: it is ${data.defects[item]}.`;
  if (data.outlierThreshold === null) return text;
  return `${text} Its outlier score is ${items.outlier[item].toFixed(3)}, and the threshold is ${data.outlierThreshold.toFixed(3)}.`;
}

// As [title, ...content].
function listFacts(item) {
  const isPlaced = items.cluster[item] >= 0;
  return [
    isPlaced && ["Score", `${items.score[item].toFixed(3)}: how like the cluster's centre it is, up to 1`],
    (!isPlaced || clusters.length > 1) && [isPlaced ? "Next nearest" : "Nearest", clusterText(items.rival[item])],
    items.outlier && ["Outlier", verdict(item)],
    items.class[item] >= 0 && ["Class in the source", data.classes[items.class[item]]],
  ].filter(Boolean);
}

function neighbours(item) {
  if (!items.neighbours[item]?.length) return [];
  const among = items.id.length < data.total ? `, among the ${count(items.id.length)} of ${count(data.total)} that this page holds` : "";
  const grid = figures(items.neighbours[item].map((other) => [other, clusterText(items.cluster[other])]));
  return [make("h3", "", `Nearest ${canEdit ? "" : "new "}${data.noun}${among}`), make("div", "neighbours", grid)];
}

// `item` is undefined for an image that the report knows only by name. `list` holds the items to step through.
function openPicture(id, number, item, list = []) {
  const original = originalOf(id);
  const facts = [
    ["Cluster", chip(number), ` ${nameOf(number)}`],
    ...(canEdit ? [["Your label", labelControls(id, number)]] : []),
    ...(item === undefined ? [] : listFacts(item)),
    [original ? "Path" : "Id", original?.path ?? id],
  ];
  const rows = facts.flatMap(([name, ...value]) => [make("dt", "", name), make("dd", "", ...value)]);

  const [previous, next] = [-1, 1].map((step) => list[list.indexOf(item) + step]);
  const go = (other) => other !== undefined && openItem(other, list);
  // At the list's end, a button that was disabled outright would lose the focus.
  const stepper = (other, text, key) => keyed(Object.assign(button("", () => go(other), text), { ariaDisabled: other === undefined }), key);
  const actions = make("div", "actions");
  if (list.length > 1) actions.append(stepper(previous, "← Previous", "previous"), stepper(next, "Next →", "next"));
  if (number >= 0) actions.append(button("", () => openCluster(number), "Show its cluster"));
  if (original) actions.append(Object.assign(make("a", "", "Open the original"), { href: original.url, target: "_blank" }));
  $("picture").onkeydown = (event) => {
    if (!event.target.matches("input, select")) go({ ArrowLeft: previous, ArrowRight: next }[event.key]);
  };
  const body = make("div", "viewer", ...(pictures ? [stage(item, original)] : []), make("div", "", actions, make("dl", "", ...rows)));
  showDialog($("picture"), make("h2", "", shownName(id)), body, ...neighbours(item));
  $("picture").scrollTop = 0;
}

const openItem = (item, list) => openPicture(items.id[item], items.cluster[item], item, list);
