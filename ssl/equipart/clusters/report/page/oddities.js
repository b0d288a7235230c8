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

$("more-groups").onclick = () => {
  const firstNew = groupsShown;
  groupsShown *= 2;
  showDuplicates();
  $("duplicate-list").children[firstNew].querySelector("button").focus();
};
