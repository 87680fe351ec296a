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
}

drawOverview();
setUpCurves();
setUpList();
setUpReader();
drawAddress();
addEventListener("popstate", drawAddress);
// A link that names an episode opens there. After a reload, the browser restores the scroll position instead.
if (isLacking()) $("#lacking").scrollIntoView({ block: "center" });
else if (state.episode && performance.getEntriesByType("navigation")[0].type === "navigate") enterReader();
