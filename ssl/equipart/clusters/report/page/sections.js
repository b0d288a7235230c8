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

// Outliers and near-duplicates.
const PICTURES_PER_GROUP = 6;
const GROUPS_AT_A_TIME = 24;
let groupsShown = GROUPS_AT_A_TIME;

function showOutliers() {
  const entry = (item) => [item, data.defects[item] ?? `outlier score ${items.outlier[item].toFixed(2)}`, clusterText(items.cluster[item])];
  $("outlier-list").replaceChildren(figures(data.outliers.map(entry)));
}

function formatBytes(bytes) {
  if (bytes < 1e4) return `${count(bytes)} bytes`;
  return bytes < 1e6 ? `${Math.round(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

function copies(group, limit) {
  return figures(group.items.slice(0, limit).map((item, index) => {
    const { pixels, bytes, twin } = group.files[index];
    const likeness = twin === null ? `similarity ${group.similarities[index].toFixed(3)}` : make("span", "exact", `exact copy ${twin}`);
    return [item, pixels && `${pixels[0]} × ${pixels[1]} pixels`, bytes && formatBytes(bytes), likeness].filter((note) => note !== null);
  }));
}

function duplicateGroup(group, number) {
  const heading = `Group ${number}: ${count(group.size)} ${data.noun}`;
  const element = make("div", "panel", make("h3", "", heading), copies(group, PICTURES_PER_GROUP));
  element.style.setProperty("--count", Math.min(group.size, PICTURES_PER_GROUP));
  if (group.size <= PICTURES_PER_GROUP) return element;
  const rest = group.size - group.items.length;
  const note = rest ? [make("p", "soft", `${count(rest)} more are in duplicates.csv.`)] : [];
  const open = () => showDialog($("detail"), make("h2", "", heading), copies(group, Infinity), ...note);
  element.append(button("more", open, `+${count(group.size - PICTURES_PER_GROUP)} more`));
  return element;
}

function showDuplicates() {
  $("duplicate-list").replaceChildren(...data.duplicates.slice(0, groupsShown).map(duplicateGroup));
  $("more-groups").hidden = data.duplicates.length <= groupsShown;
}

if ($("duplicates")) $("more-groups").onclick = () => {
  const firstNew = groupsShown;
  groupsShown *= 2;
  showDuplicates();
  $("duplicate-list").children[firstNew].querySelector("button").focus();
};

// Draws the page, and again whatever shows names when one has changed.
function showNamed() {
  showSizes();
  select(view.selected);
  showOutliers();
  if ($("confusion")) showConfusion();
}

let isPressed = false;
addEventListener("pointerdown", () => (isPressed = true));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isPressed = false));

// A field reports its change as the focus leaves it. The click or the Tab that took the focus must end first.
function afterRenaming() {
  setTimeout(() => {
    if (isPressed) return afterRenaming();
    regroup();
    showCards(page, true);
    showNamed();
  }, 20);
}

showCards(0);
showNamed();
if ($("duplicates")) showDuplicates();
