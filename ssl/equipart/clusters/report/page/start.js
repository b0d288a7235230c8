// Draws the page, and again whatever rests on the names and labels when one has changed.
function showNamed() {
  showSizes();
  select(view.selected);
  if ($("confusion")) showConfusion();
  if (canEdit) showLabelled();
}

let isPressed = false;
addEventListener("pointerdown", () => (isPressed = true));
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => (isPressed = false));

// A field reports its change as the focus leaves it. The click or the Tab that took the focus must end first.
function afterEditing() {
  setTimeout(() => {
    if (isPressed) return afterEditing();
    const restoreFocus = bookmark();
    regroup();
    mendCards();
    showNamed();
    if ($("detail").open && $("detail").number !== null) showCluster($("detail").number);
    updateLive();
    restoreFocus();
  }, 20);
}

if (canEdit) openDraft();
regroup();
dealCards();
showNamed();
showOutliers();
$("new-kinds")?.append(...apart.slice(0, -1).map(newKind));
if (canEdit) {
  showSaving();
  showSuggestions();
  showDuplicates();
}
