// What ties the report's sections together.

// Links to anchors would not do: in a notebook's frame they load the notebook's own address.
function goTo(id) {
  $(id).scrollIntoView();
  $(id).focus({ preventScroll: true });
}

for (const button of document.querySelectorAll("[data-go]")) button.addEventListener("click", () => goTo(button.dataset.go));

for (const button of document.querySelectorAll("[data-pick]")) {
  button.addEventListener("click", () => {
    if (button.dataset.in) showRun(RUNS[button.dataset.in]);
    pick(button.dataset.pick, button.dataset.name);
    goTo("layers");
  });
}

for (const button of document.querySelectorAll("[data-node]")) {
  button.addEventListener("click", () => {
    goTo("timeline");
    $("tracks").focus({ preventScroll: true });
    select(view.run, Number(button.dataset.node));
  });
}

const RUN_CHOICES = [...document.querySelectorAll("input[name=run]")];
RUN_CHOICES.forEach((choice, index) => choice.addEventListener("change", () => showRun(RUNS[index])));

when("run", () => {
  const index = RUNS.indexOf(view.run);
  // The verdicts differ in height, and the timeline must not jump away from under the pointer.
  const before = $("timeline").getBoundingClientRect().top;
  for (const verdict of document.querySelectorAll("[data-run]")) verdict.hidden = Number(verdict.dataset.run) !== index;
  if (scrollY) scrollBy(0, $("timeline").getBoundingClientRect().top - before);
  RUN_CHOICES[index].checked = true;
});

addEventListener("keydown", (event) => {
  if (event.target === $("search") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") closeInspector();
  if (event.key !== "/") return;
  event.preventDefault();
  $("search").focus();
  $("search").select();
});
