// The data, and the small pieces that every section is built from. Text enters the page only as text nodes.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { items, clusters, pictures } = data;
const total = clusters.reduce((sum, cluster) => sum + cluster.size, 0);
const count = (value) => value.toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share < 0.001 && share > 0 ? 2 : 1)}%`;

const PALETTE = ["#6ea8fe", "#ffa94d", "#63d297", "#ff8787", "#b197fc", "#3bc9db", "#f7d247", "#f783c4", "#a9d84b", "#c9a888"];
const colour = (cluster) => PALETTE[cluster] ?? `hsl(${(cluster * 137.508) % 360} 66% ${58 + 7 * (cluster % 3)}%)`;

const sheets = (pictures?.sheets ?? []).map((text) => {
  const bytes = atob(text);
  const array = new Uint8Array(bytes.length);
  for (let i = 0; i < bytes.length; i++) array[i] = bytes.charCodeAt(i);
  return Object.assign(new Image(), { src: URL.createObjectURL(new Blob([array], { type: "image/jpeg" })) });
});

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

function clickable(element, action) {
  element.onclick = action;
  element.onkeydown = (event) => event.key === "Enter" && (event.preventDefault(), action());
  return Object.assign(element, { role: "button", tabIndex: 0 });
}

// The item's sheet, and its column and row there.
function locate(item) {
  const { columns } = pictures;
  return [sheets[Math.floor(item / columns ** 2)], item % columns, Math.floor(item / columns) % columns];
}

function describe(item) {
  const label = items.label[item] < 0 ? "" : `\nlabel ${data.classes[items.label[item]]}`;
  return `${items.id[item]}\ncluster ${items.cluster[item]}, score ${items.score[item].toFixed(3)}${label}`;
}

function tile(item) {
  if (!pictures) return Object.assign(make("div", "tile name", items.id[item]), { title: describe(item) });
  const [sheet, column, row] = locate(item);
  // One pixel is left off each edge, or scaling would blend in the next tile.
  const whole = pictures.columns * pictures.side, seen = pictures.side - 2;
  const at = (index) => `${(100 * (index * pictures.side + 1)) / (whole - seen)}%`;
  const element = Object.assign(make("div", "tile"), { title: describe(item), role: "img" });
  return styled(element, {
    backgroundImage: `url(${sheet.src})`,
    backgroundSize: `${(100 * whole) / seen}%`,
    backgroundPosition: `${at(column)} ${at(row)}`,
  });
}

function figure(item, note) {
  const name = pictures ? [make("div", "name", items.id[item].split("/").slice(-2).join("/"))] : [];
  return Object.assign(make("figure", "", tile(item), make("figcaption", "", ...name, note)), { title: describe(item) });
}

const chip = (cluster) => styled(make("span", "chip", cluster), { background: colour(cluster) });

function showTip(event, ...children) {
  const tip = $("tip");
  tip.hidden = !children.length;
  tip.replaceChildren(...children);
  const left = Math.min(event.clientX + 16, innerWidth - tip.offsetWidth - 8);
  const top = Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8);
  styled(tip, { left: `${left}px`, top: `${top}px` });
}

// Each cluster's most frequent label, and how many of its images are labelled.
for (const [label, number, images] of data.confusion) {
  const cluster = clusters[number];
  cluster.labelled = (cluster.labelled ?? 0) + images;
  if (images > (cluster.most ?? 0)) Object.assign(cluster, { label, most: images });
}
