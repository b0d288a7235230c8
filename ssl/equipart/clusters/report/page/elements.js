// The data, and the small pieces that every section is built from. Text enters the page only as text nodes.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { items, clusters, pictures } = data;
const canEdit = !data.isPrediction;
const count = (value) => value.toLocaleString("en");
const counted = (value, plural) => `${count(value)} ${value === 1 ? plural.slice(0, -1) : plural}`;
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

// `update` runs now, and again whenever a name or a label has changed.
function live(element, update) {
  element.classList.add("live");
  element.update = update;
  update(element);
  return element;
}

const updateLive = () => document.querySelectorAll(".live").forEach((element) => element.update(element));

// When a part of the page is drawn anew, the focus passes to the element there that has the first of its `keys`.
function keyed(element, ...keys) {
  element.dataset.keys = keys.join(" ");
  return element;
}

// Returns what brings the focus back to where it is now, if that element is replaced meanwhile.
function bookmark() {
  const element = document.activeElement;
  const part = element.closest("[id]");
  return () => {
    if (element.isConnected) return;
    const heir = part.querySelector(`[data-keys~="${element.dataset.keys?.split(" ")[0]}"]`);
    if (!heir) part.tabIndex = -1;
    (heir ?? part).focus({ preventScroll: true });
  };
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
    if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey || !members.includes(event.target)) return;
    event.stopPropagation();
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
  const restoreFocus = bookmark();
  const close = keyed(button("close", () => dialog.close(), "Close"), "close");
  dialog.replaceChildren(make("div", "", make("div", "bar", heading, close), ...children));
  $("tip").hidden = true;
  if (dialog.open) return restoreFocus();
  dialog.onclose = restoreFocus;
  dialog.showModal();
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
// Among new images, -1 stands for no cluster, and -2, -3 and so on for the new kinds.
const PALETTE = ["#6ea8fe", "#ffa94d", "#63d297", "#ff8787", "#b197fc", "#3bc9db", "#f7d247", "#f783c4", "#a9d84b", "#c9a888"];
const NO_CLUSTER = -1;
const names = clusters.map((cluster) => cluster.name);
let groups = []; // the largest first
const groupOf = {}; // by number
const apart = [...data.newKinds.map((kind, index) => ({ ...kind, number: NO_CLUSTER - 1 - index })), { items: [], number: NO_CLUSTER }];
apart.at(-1).size = [...clusters, ...data.newKinds].reduce((rest, { size }) => rest - size, data.total);
for (const group of apart) groupOf[group.number] = group;

function colour(number) {
  if (number < 0) return number === NO_CLUSTER ? "#686b73" : "#d6204b";
  const first = groupOf[number].number;
  return PALETTE[first] ?? `hsl(${(first * 137.508) % 360} 66% ${58 + 7 * (first % 3)}%)`;
}

function chip(number) {
  const text = number >= 0 ? number : number === NO_CLUSTER ? "none" : `new ${NO_CLUSTER - number}`;
  return styled(make("span", number < 0 ? "chip apart" : "chip", text), { background: colour(number) });
}

const nameOf = (number) => names[number] ?? (number === NO_CLUSTER ? "no cluster" : `new kind ${NO_CLUSTER - number}`);
const clusterText = (number) => (number < 0 ? nameOf(number) : `cluster ${number}${names[number] && `, ${names[number]}`}`);

function regroup() {
  const byKey = new Map();
  clusters.forEach((cluster, number) => {
    const key = names[number] || number;
    if (!byKey.has(key)) byKey.set(key, { number, members: [], size: 0, classes: new Map(), mainClass: null, most: 0 });
    const group = byKey.get(key);
    group.members.push(number);
    group.size += cluster.size;
    groupOf[number] = group;
  });
  groups = [...byKey.values()].sort((a, b) => b.size - a.size);
  for (const [label, number, images] of data.classCounts ?? data.confusion) {
    const group = groupOf[number];
    const sum = (group.classes.get(label) ?? 0) + images;
    group.classes.set(label, sum);
    if (sum > group.most) Object.assign(group, { mainClass: label, most: sum });
  }
}
