// The clusters' names. A group is the clusters that share a name, or one without any, and goes by its lowest number.
const PALETTE = ["#6ea8fe", "#ffa94d", "#63d297", "#ff8787", "#b197fc", "#3bc9db", "#f7d247", "#f783c4", "#a9d84b", "#c9a888"];
const DRAFT_KEY = `equipart names ${data.fingerprint}`;
const names = clusters.map((cluster) => cluster.name);
let groups = []; // the largest first
let groupOf = []; // by cluster

function colour(number) {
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
  for (const [label, number, images] of data.labelCounts ?? data.confusion) {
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
