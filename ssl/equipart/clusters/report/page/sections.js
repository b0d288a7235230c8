// Classes down, clusters across. Clusters follow their most frequent class, so that agreement is a diagonal.
const MOST_TABLE_ROWS = 40;
const MOST_TABLE_COLUMNS = 30;
const MOST_PARTS = 5; // of a bar

function showConfusion() {
  const classSizes = new Map();
  const counts = new Map(); // by group, then by class
  for (const [label, number, images] of data.confusion) {
    const column = counts.get(groupOf[number]) ?? new Map();
    counts.set(groupOf[number], column.set(label, (column.get(label) ?? 0) + images));
    classSizes.set(label, (classSizes.get(label) ?? 0) + images);
  }
  const down = [...classSizes.keys()];
  const across = groups.filter((group) => counts.has(group)).sort((a, b) => a.mainClass - b.mainClass);
  const fits = down.length <= MOST_TABLE_ROWS && across.length <= MOST_TABLE_COLUMNS;
  $("confusion").replaceChildren(...(fits ? confusionTable : confusionBars)(down, across, counts, classSizes));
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
  const head = make("tr", "", make("th", "soft", "class ↓  cluster →"), ...across.map(heading));
  const rows = down.map((label) => make("tr", "", make("th", "", make("span", "name", data.classes[label])), ...across.map((group) => cell(label, group))));
  const caption = `Each row is a class and each column a cluster. A cell counts the ${data.noun} that have both.`;
  return [make("p", "soft", caption), styled(make("table", "", head, ...rows), { minWidth: `${130 + (names.some(Boolean) ? 72 : 36) * across.length}px` })];
}

// A table that large would be nearly empty, so each class is a bar of its largest parts.
function confusionBars(down, across, counts, classSizes) {
  const parts = new Map(down.map((label) => [label, []]));
  for (const group of across) for (const [label, images] of counts.get(group)) parts.get(label).push([images, group.number]);
  const rows = down.flatMap((label) => {
    const size = classSizes.get(label);
    const bar = parts.get(label).sort((a, b) => b[0] - a[0]).slice(0, MOST_PARTS).map(([images, number]) => {
      const part = Object.assign(make("span", "chip", clusterText(number)), { title: `${count(images)} in ${clusterText(number)}` });
      return styled(part, { width: `${(100 * images) / size}%`, background: colour(number) });
    });
    return [make("span", "name", data.classes[label]), make("div", "parts", ...bar), make("span", "soft number", count(size))];
  });
  const caption = `Each of the ${count(down.length)} classes is a bar, parted among the ${MOST_PARTS} clusters that have most of its ${data.noun}. Point at a part for its count.`;
  return [make("p", "soft", caption), make("div", "bars scrolls", ...rows)];
}

// New kinds, outliers and near-duplicates.
const PICTURES_PER_GROUP = 6;
const GROUPS_AT_A_TIME = 24;
let groupsShown = GROUPS_AT_A_TIME;

function newKind({ number, size, items: members }) {
  const nearest = members.map((item) => items.rival[item]);
  const often = (cluster) => nearest.filter((other) => other === cluster).length;
  const closest = nearest.reduce((best, cluster) => (often(cluster) > often(best) ? cluster : best));
  const shown = members.length < size ? `, of which ${count(members.length)} are shown` : "";
  const heading = make("div", "bar",
    make("h2", "", `New kind ${NO_CLUSTER - number}`),
    make("p", "", `${counted(size, data.noun)}${shown}. The nearest is ${clusterText(closest)}.`),
    button("", () => showOnMap(number), "Show on the map"),
  );
  return make("div", "panel alert", heading, make("div", "scrolls", figures(members.map((item) => [item]))));
}

function showOutliers() {
  const entry = (item) => {
    const score = items.outlier ? `outlier score ${items.outlier[item].toFixed(2)}` : "";
    const place = () => (items.cluster[item] === NO_CLUSTER ? `near ${clusterText(items.rival[item])}` : clusterText(items.cluster[item]));
    return [item, data.defects[item] ?? score, live(make("span", ""), (note) => (note.textContent = place()))];
  };
  $("outlier-list").replaceChildren(figures(data.outliers.map(entry)));
  $("unusual").replaceChildren(figures(data.unusual.map(entry)));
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
  const open = () => {
    $("detail").number = null;
    showDialog($("detail"), make("h2", "", heading), copies(group, Infinity), ...note);
  };
  element.append(button("more", open, `+${count(group.size - PICTURES_PER_GROUP)} more`));
  return element;
}

function showDuplicates() {
  $("duplicate-list").replaceChildren(...data.duplicates.slice(0, groupsShown).map(duplicateGroup));
  $("more-groups").hidden = data.duplicates.length <= groupsShown;
  $("more-groups").onclick = () => {
    const firstNew = groupsShown;
    groupsShown *= 2;
    showDuplicates();
    $("duplicate-list").children[firstNew].querySelector("button").focus();
  };
}
