// Sizes, cards, a cluster's dialog, outliers and near-duplicates.
const CARDS_PER_PAGE = 48;
const numbers = [...clusters.keys()];
const bySize = [...numbers].sort((a, b) => clusters[b].size - clusters[a].size);
const columns = pictures ? Math.max(4, Math.min(6, clusters[bySize[0]].typical.length)) : 3;
let page = 0;

function title(number) {
  const { size, label, most, labelled } = clusters[number];
  const parts = [chip(number), make("strong", "", count(size)), make("span", "soft", percent(size / total))];
  if (labelled) parts.push(make("span", "label", `${Math.round((100 * most) / labelled)}% “${data.classes[label]}”`));
  return make("div", "title", ...parts);
}

function gallery(heading, className, elements) {
  return elements.length ? [make("h3", "", heading), make("div", className, ...elements)] : [];
}

function openCluster(number) {
  const { typical, borderline } = clusters[number];
  const close = Object.assign(make("button", "", "Close"), { onclick: () => $("detail").close() });
  $("detail").replaceChildren(make("div", "",
    make("div", "bar", title(number), close),
    ...gallery("Typical", "figures-grid", typical.map((item) => figure(item, `score ${items.score[item].toFixed(3)}`))),
    ...gallery("Borderline", "figures-grid", borderline.map((item) => figure(item, `near cluster ${items.rival[item]}`))),
  ));
  $("tip").hidden = true;
  $("detail").showModal();
}

function card(number) {
  const { typical, borderline } = clusters[number];
  const rows = pictures && typical.length < 2 * columns ? 1 : 2;
  const element = make("article", "panel card",
    title(number),
    ...gallery("Typical", "tiles", typical.slice(0, rows * columns).map(tile)),
    ...gallery("Borderline", "tiles", borderline.slice(0, columns).map(tile)),
  );
  return clickable(element, () => openCluster(number));
}

function matches(number, query) {
  if (/^\d+$/.test(query) && Number(query) < clusters.length) return Number(query) === number;
  const { typical, borderline, label } = clusters[number];
  const names = [data.classes[label] ?? "", ...[...typical, ...borderline].map((item) => items.id[item])];
  return names.some((name) => name.toLowerCase().includes(query));
}

function showCards(wanted) {
  const query = $("find").value.trim().toLowerCase();
  const ordered = { largest: bySize, smallest: [...bySize].reverse(), number: numbers }[$("order").value];
  const found = ordered.filter((number) => !query || matches(number, query));
  page = wanted;
  const first = page * CARDS_PER_PAGE, shown = found.slice(first, first + CARDS_PER_PAGE);
  $("cards").replaceChildren(...(shown.length ? shown.map(card) : [make("p", "soft", "No cluster matches.")]));
  $("pager").hidden = found.length <= CARDS_PER_PAGE;
  $("page").textContent = `${count(first + 1)} to ${count(first + shown.length)} of ${count(found.length)}`;
  $("previous").disabled = !page;
  $("next").disabled = first + shown.length >= found.length;
}

function sizeRow(number) {
  const { size, typical } = clusters[number];
  const fill = styled(make("div", "fill"), { width: `${(100 * size) / clusters[bySize[0]].size}%`, background: colour(number) });
  const row = make("div", "size", chip(number), pictures && size ? tile(typical[0]) : make("span", ""), fill, make("span", "", count(size)));
  row.onpointerenter = () => highlight(number);
  row.onpointerleave = () => highlight(null);
  return clickable(row, () => openCluster(number));
}

$("sizes").classList.toggle("few", clusters.length <= 11);
for (const number of bySize) $("sizes").append(sizeRow(number));

$("cards").style.cssText = `--columns: ${columns}; --card: ${columns === 4 ? 210 : 250}px`;
$("find").oninput = $("order").onchange = () => showCards(0);
for (const [button, step] of [["previous", -1], ["next", 1]]) {
  $(button).onclick = () => (showCards(page + step), $("clusters").scrollIntoView());
}
$("detail").onclick = (event) => event.target === $("detail") && $("detail").close();
showCards(0);

const inCluster = (item) => figure(item, `cluster ${items.cluster[item]}`);
$("outlier-list").append(...data.outliers.map(inCluster));
for (const group of data.duplicates) {
  const more = group.size > group.items.length ? [make("span", "soft", `+${count(group.size - group.items.length)}`)] : [];
  $("duplicate-list").append(make("div", "panel", ...group.items.map(inCluster), ...more));
}
