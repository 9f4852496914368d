// Labels for the points of a plot, each where it cannot be taken for another point's. All sizes are pixels.

const LABEL_LETTER_PX = 6.6;
const LABEL_HEIGHT_PX = 12;
const MARKER_RADIUS_PX = 6;
/** A label that is further from its point than the first of these gets a line to it. */
const LABEL_GAPS_PX = [MARKER_RADIUS_PX + 1, 18, 32];
/** Lines rise to the right, so the first sides are those that they do not cross. */
const LABEL_SIDES = [[-1, -1], [1, 1], [-1, 0], [0, -1], [0, 1], [1, 0], [1, -1], [-1, 1]];

const gapBetween = (a, b) => Math.hypot(Math.max(Math.abs(a.x - b.x) - a.reachX - b.reachX, 0), Math.max(Math.abs(a.y - b.y) - a.reachY - b.reachY, 0));

/**
 * `marks` are { x, y, text, mayLead }, the most important first. Gives { labels, missing }, where a label is
 * { mark, x, y, leads }. Marks that lie on each other and read the same share a label.
 */
function placeLabels(marks, width, height) {
  const dots = marks.map((mark) => ({ ...mark, reachX: 0, reachY: 0 }));
  const labels = [];
  let missing = 0;
  marks.forEach((mark, index) => {
    if (labels.some((label) => label.mark.text === mark.text && Math.hypot(label.mark.x - mark.x, label.mark.y - mark.y) < 2 * MARKER_RADIUS_PX)) return;
    const [reachX, reachY] = [(LABEL_LETTER_PX * mark.text.length) / 2, LABEL_HEIGHT_PX / 2];
    const places = LABEL_GAPS_PX.slice(0, mark.mayLead ? undefined : 1).flatMap((gap, far) =>
      LABEL_SIDES.map(([across, down]) => {
        const step = gap / Math.hypot(across, down);
        return { mark, leads: far > 0, reachX, reachY, x: mark.x + across * (step + reachX), y: mark.y + down * (step + reachY) };
      }),
    );
    const isClear = (place) => {
      const clearance = (dot) => (place.leads || dot.text === mark.text ? MARKER_RADIUS_PX : gapBetween(place, dots[index]) + MARKER_RADIUS_PX);
      const isInside = reachX <= place.x && place.x <= width - reachX && reachY <= place.y && place.y <= height - reachY;
      return isInside && labels.every((label) => gapBetween(place, label) > 3) && dots.every((dot) => gapBetween(place, dot) >= clearance(dot));
    };
    const place = places.find(isClear);
    if (place) labels.push(place);
    else missing++;
  });
  return { labels, missing };
}
