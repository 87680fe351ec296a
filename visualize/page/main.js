// Starts the page.

function draw() {
  drawCurves();
  drawFilters();
  drawTable();
  drawSelection();
  drawReader();
}

function drawAddress() {
  readAddress();
  draw();
  if (isFilteredOut()) { // A link shows its episode, whatever the filters are.
    Object.assign(state, { scope: "all", end: "", errors: "", query: "" });
    draw();
  }
  if (isLacking()) $("#lacking").scrollIntoView({ block: "center" });
}

drawOverview();
setUpCurves();
setUpList();
setUpReader();
drawAddress();
addEventListener("popstate", drawAddress);
// A link that names an episode opens there. After a reload, the browser restores the scroll position instead.
if (state.episode && !isLacking() && performance.getEntriesByType("navigation")[0].type === "navigate") enterReader();
