// The data, and the small pieces that every section is built from. Text enters the page only as text nodes.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { items, clusters, pictures } = data;
const total = clusters.reduce((sum, cluster) => sum + cluster.size, 0);
const count = (value) => value.toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share < 0.001 && share > 0 ? 2 : 1)}%`;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

function button(className, action, ...children) {
  return Object.assign(make("button", className, ...children), { type: "button", onclick: action });
}

// Makes a long list one stop for Tab. The arrow keys move within it.
function arrowKeys(container) {
  const members = [...container.querySelectorAll("button")];
  members.forEach((member, index) => (member.tabIndex = index ? -1 : 0));
  let current = members[0];
  for (const member of members) {
    member.onfocus = () => {
      current.tabIndex = -1;
      member.tabIndex = 0;
      current = member;
    };
  }
  container.onkeydown = (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    const perRow = members.filter((member) => member.offsetTop === members[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perRow, ArrowDown: perRow }[event.key];
    const next = members[members.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
  };
  return container;
}

function showDialog(dialog, heading, ...children) {
  const close = button("close", () => dialog.close(), "Close");
  dialog.replaceChildren(make("div", "", make("div", "bar", heading, close), ...children));
  $("tip").hidden = true;
  if (!dialog.open) dialog.showModal();
  close.focus();
}

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclick = (event) => {
    if (event.target === dialog) dialog.close();
  };
}

// `at` has a clientX and a clientY. Without children, the tip is hidden.
function showTip(at, ...children) {
  const tip = $("tip");
  tip.hidden = !children.length;
  tip.replaceChildren(...children);
  if (tip.hidden) return;
  const left = Math.min(at.clientX + 16, innerWidth - tip.offsetWidth - 8);
  const top = Math.min(at.clientY + 16, innerHeight - tip.offsetHeight - 8);
  styled(tip, { left: `${left}px`, top: `${top}px` });
}

// The clusters' names. A group is the clusters that share a name, or one without any, and goes by its lowest number.
const PALETTE = ["#6ea8fe", "#ffa94d", "#63d297", "#ff8787", "#b197fc", "#3bc9db", "#f7d247", "#f783c4", "#a9d84b", "#c9a888"];
const DRAFT_KEY = `equipart names ${data.fingerprint}`;
const names = clusters.map((cluster) => cluster.name);
let groups = []; // the largest first
let groupOf = []; // by cluster

function colour(number) {
  if (number < 0) return "#b4b6bd";
  const first = groupOf[number].number;
  return PALETTE[first] ?? `hsl(${(first * 137.508) % 360} 66% ${58 + 7 * (first % 3)}%)`;
}

const chip = (number) => styled(make("span", "chip", number), { background: colour(number) });
const clusterText = (number) => (names[number] ? `cluster ${number}, ${names[number]}` : `cluster ${number}`);

function regroup() {
  const byKey = new Map();
  groupOf = clusters.map((cluster, number) => {
    const key = names[number] || number;
    if (!byKey.has(key)) byKey.set(key, { number, members: [], size: 0, labels: new Map(), label: null, most: 0 });
    const group = byKey.get(key);
    group.members.push(number);
    group.size += cluster.size;
    return group;
  });
  groups = [...byKey.values()].sort((a, b) => b.size - a.size);
  for (const [label, number, images] of data.classCounts ?? data.confusion) {
    const group = groupOf[number];
    const sum = (group.labels.get(label) ?? 0) + images;
    group.labels.set(label, sum);
    if (sum > group.most) Object.assign(group, { label, most: sum });
  }
}

// A field that names the clusters `numbers`.
function nameField(numbers) {
  const field = make("input", "naming");
  Object.assign(field, { value: names[numbers[0]], placeholder: "Name", ariaLabel: `Name of cluster ${numbers.join(" and ")}` });
  field.onchange = () => {
    field.value = field.value.normalize("NFC").replace(/\s+/g, " ").trim();
    for (const number of numbers) names[number] = field.value;
    useStorage(() => localStorage.setItem(DRAFT_KEY, JSON.stringify(names)));
    noteUnsaved();
    afterRenaming();
  };
  return field;
}

// A browser may forbid storage. Typed names then last only while the page is open.
function useStorage(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

function noteUnsaved() {
  if (names.every((name, number) => name === clusters[number].name)) return;
  $("names-note").textContent = "These names are only in this browser. To use them, save them and put names.csv beside clusters.csv.";
}

function saveNames() {
  // The apostrophe keeps a spreadsheet from running a name as a formula, and equipart reads past it.
  const cell = (name) => `"${name.replace(/(?<=^|;)(?=['"]*[=+\-@])/g, "'").replaceAll('"', '""')}"`;
  const lines = ["\ufeffcluster,name", ...names.map((name, number) => `${number},${name && cell(name)}`), ""];
  const file = new Blob([lines.join("\r\n")], { type: "text/csv" });
  Object.assign(make("a", ""), { href: URL.createObjectURL(file), download: "names.csv" }).click();
  $("names-note").textContent = "Put the downloaded names.csv beside clusters.csv. predict and export then follow it.";
}

$("save-names").onclick = saveNames;
Object.assign(names, useStorage(() => JSON.parse(localStorage.getItem(DRAFT_KEY))));
noteUnsaved();
regroup();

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
    if (items.class[item] >= 0) facts.push(["Label", data.classes[items.class[item]]]);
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
