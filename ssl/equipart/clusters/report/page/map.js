// The map: dots, or one picture for each cell of a grid. Drag moves it; the buttons, a pinch or Ctrl + wheel zoom.
// On the keyboard, the arrows move a cursor from picture to picture.
const MARGIN = 28;
const map = $("map");
const view = { zoom: 1, x: 0.5, y: 0.5, pictures: Boolean(pictures), selected: null, hovered: null, cursor: null, frame: 0 };
const tallest = items.y.reduce((most, y) => Math.max(most, y), 1e-6);
let targets = []; // what is drawn, as [item, x, y]

const cellSide = () => Math.min(64, 24 + 4 * view.zoom);
const spans = () => [map.clientWidth, map.clientHeight].map((length) => (length - 2 * MARGIN) * view.zoom);

function drawMap() {
  const width = map.clientWidth, height = map.clientHeight, [across, down] = spans();
  Object.assign(map, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = map.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const left = width / 2 - view.x * across, top = height / 2 - view.y * down, side = cellSide();
  const lit = groupOf[view.hovered ?? view.selected];
  const isLit = (item) => !lit || groupOf[items.cluster[item]] === lit;

  const cells = new Map();
  for (let item = 0; item < items.id.length; item++) {
    let x = items.x[item] * across, y = (items.y[item] / tallest) * down, key = item, miss = 0;
    if (view.pictures) {
      const column = Math.round(x / side), row = Math.round(y / side);
      miss = Math.hypot(x - column * side, y - row * side) + (isLit(item) ? 0 : 2 * side);
      if (item === view.cursor) miss = -1;
      [key, x, y] = [column * 1e5 + row, column * side, row * side];
    }
    const isSeen = Math.abs(left + x - width / 2) < width / 2 + side && Math.abs(top + y - height / 2) < height / 2 + side;
    if (isSeen && miss < (cells.get(key)?.[3] ?? Infinity)) cells.set(key, [item, left + x, top + y, miss]);
  }
  targets = [...cells.values()];

  const radius = Math.min(6, (items.id.length > 3000 ? 1.6 : 2.6) * Math.sqrt(view.zoom));
  for (const [item, x, y] of targets) {
    context.globalAlpha = isLit(item) ? 1 : 0.12;
    context.fillStyle = colour(items.cluster[item]);
    context.beginPath();
    if (view.pictures) context.roundRect(x - side / 2 + 0.5, y - side / 2 + 0.5, side - 1, side - 1, 4);
    else context.arc(x, y, lit && isLit(item) ? radius + 1.5 : radius, 0, 2 * Math.PI);
    context.fill();
    if (!view.pictures) continue;
    const inner = side - 6;
    context.drawImage(...locate(item, false), x - inner / 2, y - inner / 2, inner, inner);
  }
  if (map.matches(":focus-visible")) drawCursor(context, view.pictures ? side : 12);
}

const cursorTarget = () => targets.find(([item]) => item === view.cursor);

function drawCursor(context, side) {
  if (!cursorTarget()) return;
  const [, x, y] = cursorTarget();
  Object.assign(context, { globalAlpha: 1, lineWidth: 3, strokeStyle: getComputedStyle(map).color });
  context.strokeRect(x - side / 2 - 1, y - side / 2 - 1, side + 2, side + 2);
}

function redraw() {
  const reach = 0.5 / view.zoom;
  for (const axis of ["x", "y"]) view[axis] = Math.max(reach, Math.min(1 - reach, view[axis]));
  $("zoom-reset").ariaDisabled = view.zoom === 1;
  map.classList.toggle("zoomed", view.zoom > 1);
  cancelAnimationFrame(view.frame);
  view.frame = requestAnimationFrame(drawMap);
}

function highlight(number) {
  view.hovered = number;
  redraw();
}

// Lights a cluster until another is selected, or null.
function select(number) {
  view.selected = number;
  for (const row of $("sizes").children) row.ariaPressed = row.group === groupOf[number];
  $("selection").hidden = number === null;
  if (number !== null) $("selected").replaceChildren(chip(groupOf[number].number), ` ${nameOf(number)}`);
  $("open-selected").hidden = number < 0;
  highlight(null);
}

// Brings a cluster into view, but for a few strays. It zooms out as far as that takes, and never in.
function moveTo(number) {
  const members = [...items.id.keys()].filter((item) => groupOf[items.cluster[item]] === groupOf[number]);
  if (!members.length) return;
  const strays = Math.floor(members.length / 20);
  for (const [axis, scale] of [["x", 1], ["y", tallest]]) {
    const sorted = members.map((item) => items[axis][item] / scale).sort((a, b) => a - b);
    const low = sorted[strays], high = sorted.at(-1 - strays);
    view[axis] = (low + high) / 2;
    view.zoom = Math.max(1, Math.min(view.zoom, 0.8 / (high - low)));
  }
  redraw();
}

function showOnMap(number) {
  select(number);
  moveTo(number);
  map.scrollIntoView({ block: "center" });
  map.focus();
}

// Moves the cursor to the nearest picture in the direction (dx, dy), and the map with it.
function moveCursor(dx, dy) {
  const from = cursorTarget();
  const [, fromX, fromY] = from ?? [null, map.clientWidth / 2, map.clientHeight / 2];
  const lit = groupOf[view.selected];
  let least = Infinity;
  for (const [item, x, y] of targets) {
    const ahead = (x - fromX) * dx + (y - fromY) * dy;
    const aside = (x - fromX) * dy - (y - fromY) * dx;
    const cost = Math.abs(ahead) + 3 * Math.abs(aside);
    const isWanted = !lit || groupOf[items.cluster[item]] === lit;
    if (!isWanted || (from && ahead < 1) || cost >= least) continue;
    least = cost;
    view.cursor = item;
  }
  if (least === Infinity) return panBy(dx, dy);
  view.x = items.x[view.cursor];
  view.y = items.y[view.cursor] / tallest;
  $("cursor").textContent = describe(view.cursor);
  redraw();
}

function panBy(dx, dy) {
  view.x += (0.2 * dx) / view.zoom;
  view.y += (0.2 * dy) / view.zoom;
  redraw();
}

// Keeps the point at (x, y) pixels from the middle where it is.
function zoomBy(factor, x = 0, y = 0) {
  const before = spans();
  view.zoom = Math.max(1, Math.min(64, view.zoom * factor));
  const after = spans();
  view.x += x / before[0] - x / after[0];
  view.y += y / before[1] - y / after[1];
  redraw();
}

function itemAt(event) {
  let found = null, least = view.pictures ? 0.7 * cellSide() : 10;
  for (const [item, x, y] of targets) {
    const distance = Math.hypot(x - event.offsetX, y - event.offsetY);
    if (distance < least) [found, least] = [item, distance];
  }
  return found;
}

let dragged = 0;
const pointers = new Map(); // those that are down, each with its latest place from the map's middle
const placeOf = (event) => [event.offsetX - map.clientWidth / 2, event.offsetY - map.clientHeight / 2];
map.onpointerdown = (event) => {
  if (!pointers.size) dragged = 0;
  if (event.button === 0) pointers.set(event.pointerId, placeOf(event));
  map.setPointerCapture(event.pointerId);
};
map.onpointerup = map.onpointercancel = (event) => pointers.delete(event.pointerId);
map.onpointerleave = () => showTip();
map.onpointermove = (event) => {
  const item = event.buttons ? null : itemAt(event);
  showTip(event, ...(item === null ? [] : [...(pictures ? [framed(item)] : []), describe(item)]));
  if (!pointers.has(event.pointerId)) return;
  const [fromX, fromY] = pointers.get(event.pointerId), [x, y] = placeOf(event);
  const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
  pointers.set(event.pointerId, [x, y]);
  dragged += Math.hypot(x - fromX, y - fromY);
  if (other) {
    const gap = (x, y) => Math.max(1, Math.hypot(x - other[0], y - other[1]));
    return zoomBy(gap(x, y) / gap(fromX, fromY), ...other);
  }
  view.x -= (x - fromX) / spans()[0];
  view.y -= (y - fromY) / spans()[1];
  redraw();
};
// One finger may scroll the page, but two are for the map.
map.addEventListener("touchmove", (event) => event.touches.length > 1 && event.cancelable && event.preventDefault(), { passive: false });
map.onclick = (event) => {
  if (dragged < 5 && itemAt(event) !== null) openItem(itemAt(event));
};
map.onkeydown = (event) => {
  const move = event.shiftKey ? panBy : moveCursor;
  const action = {
    ArrowLeft: () => move(-1, 0),
    ArrowRight: () => move(1, 0),
    ArrowUp: () => move(0, -1),
    ArrowDown: () => move(0, 1),
    Enter: () => view.cursor !== null && openItem(view.cursor),
    Escape: () => select(null),
    "+": () => zoomBy(1.6),
    "=": () => zoomBy(1.6),
    "-": () => zoomBy(1 / 1.6),
    0: () => zoomBy(0),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
map.onfocus = map.onblur = redraw;
$("open-selected").onclick = () => openCluster(view.selected);
$("clear-selected").onclick = () => {
  select(null);
  map.focus();
};
map.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const factor = Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 100);
  zoomBy(factor, ...placeOf(event));
}, { passive: false });
$("zoom-reset").onclick = () => zoomBy(0);
$("zoom-in").onclick = () => zoomBy(1.6);
$("zoom-out").onclick = () => zoomBy(1 / 1.6);
for (const toggle of pictures ? [$("as-pictures"), $("as-dots")] : []) {
  toggle.onclick = () => {
    view.pictures = toggle === $("as-pictures");
    $("as-pictures").ariaPressed = view.pictures;
    $("as-dots").ariaPressed = !view.pictures;
    redraw();
  };
}
new ResizeObserver(redraw).observe(map);
for (const sheet of sheets) sheet.onload = redraw;
