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
showDuplicates();
