// Labelling: in a picture's dialog, and in the row of suggestions.
const MOST_LABELLED = 500; // pictures in their gallery

function labelControls(id, own) {
  const setLabel = (label) => {
    edit(() => put("labels", safeId(id), label));
    afterEditing();
  };
  const field = labelField(id, own);
  const byNumber = [...groups].sort((a, b) => a.number - b.number);
  const options = byNumber.map((group) => new Option(clusterText(group.number), group === groupOf[own] ? own : group.number));
  const mover = Object.assign(make("select", "", new Option("Move to…", ""), ...options), { ariaLabel: "Move to a cluster" });
  mover.onchange = () => setLabel(mover.value && Number(mover.value));
  live(mover, () => {
    const label = heldLabel(safeId(id));
    mover.selectedIndex = typeof label === "number" ? byNumber.indexOf(groupOf[label]) + 1 : 0;
  });
  const remove = button("", () => (setLabel(""), field.focus()), "Remove");
  return make("div", "labelling", field, keyed(mover, "move"), live(remove, () => (remove.disabled = !labelOf(id))));
}

function showSuggestions() {
  const fields = data.suggestions.map((item) => labelField(items.id[item], items.cluster[item]));
  const grid = figures(data.suggestions.map((item) => {
    const choices = () => [...new Set([items.cluster[item], items.rival[item]].map(labelText))].join(" or ");
    return [item, live(make("span", ""), (note) => (note.textContent = `${choices()}?`))];
  }));
  [...grid.children].forEach((picture, index) => {
    const cell = make("div", "suggestion");
    picture.replaceWith(cell);
    cell.append(picture, fields[index]);
    fields[index].onfocus = () => {
      fields[index].select();
      cell.scrollIntoView({ block: "nearest" });
    };
    fields[index].onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      (fields[index + (event.shiftKey ? -1 : 1)] ?? $("save-labels")).focus();
    };
  });
  $("suggestions").replaceChildren(grid);
}

// The labelled pictures, by label, and the names that a label's field offers.
function showLabelled() {
  const rows = rowsOf("labels");
  const labelled = [...items.id.keys()].filter((item) => labelOf(items.id[item])).slice(0, MOST_LABELLED);
  labelled.sort((a, b) => labelOf(items.id[a]).localeCompare(labelOf(items.id[b])));
  const rest = rows.length - labelled.length;
  const heading = make("h3", "", `Labelled${rest ? `, and ${count(rest)} more that are not shown here` : ""}`);
  $("labelled").hidden = !rows.length;
  $("labelled").replaceChildren(heading, figures(labelled.map((item) => [item, `now in ${clusterText(items.cluster[item])}`])));

  const known = new Set([...names.filter(Boolean), ...rows.map(([, name]) => name), ...[...names.keys()].map(labelText)]);
  $("known-names").replaceChildren(...[...known].map((name) => new Option("", name)));
}
