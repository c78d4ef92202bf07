// A left-to-right layered layout. Units take the even columns. An edge has a waypoint in every column that it crosses,
// so that no edge runs behind a box and no two labels overlap.
const BOX_WIDTH = 160, LABEL_WIDTH = 180, LABEL_HEIGHT = 45, VERTICAL_GAP = 12, SWEEP_COUNT = 4;

// Set x and y, the centre, on each of `units`, which have a height, and `path` on each of `edges`. Return the size.
function computeLayout(units, edges) {
  const getMean = (items, getValue) => sumBy(items, getValue) / items.length;
  const order = [...units].sort((a, b) => getMean(a.members, getLayer) - getMean(b.members, getLayer));
  // Groups can feed each other, so an edge's path always runs in `order`, and its arrow may point left.
  const getEnds = ({ source, target }) => order.indexOf(source) < order.indexOf(target) ? [source, target] : [target, source];
  const pairs = edges.map(getEnds);
  for (const unit of order) unit.column = Math.max(0, ...pairs.filter(pair => pair[1] === unit).map(pair => pair[0].column + 2));
  const outputs = order.filter(unit => unit.members.every(isOutput));
  const lastColumn = Math.max(...order.map(unit => unit.column + (outputs.includes(unit) ? 0 : 2)));
  for (const unit of outputs) if (!pairs.some(pair => pair[0] === unit)) unit.column = lastColumn;
  for (const unit of [...order].reverse()) {
    const following = pairs.filter(pair => pair[0] === unit).map(pair => pair[1].column);
    if (following.length) unit.column = Math.min(...following) - 2;
  }

  const columns = Array.from({ length: Math.max(...order.map(unit => unit.column)) + 1 }, () => []);
  edges.forEach((edge, index) => {
    const [left, right] = pairs[index];
    const waypoints = Array.from({ length: right.column - left.column - 1 }, (_, step) => ({ column: left.column + step + 1, height: 0 }));
    waypoints.at(left === edge.source ? -1 : 0).height = LABEL_HEIGHT; // The label is next to the target.
    edge.path = [left, ...waypoints, right];
  });
  for (const item of new Set([...order, ...edges.flatMap(edge => edge.path)])) columns[item.column].push(Object.assign(item, { neighbours: [] }));
  for (const { path } of edges) path.slice(1).forEach((item, index) => { item.neighbours.push(path[index]); path[index].neighbours.push(item); });

  const getHeight = column => sumBy(column, item => item.height + VERTICAL_GAP), height = Math.max(...columns.map(getHeight));
  const stackColumn = column => {
    const gap = (height - getHeight(column)) / column.length + VERTICAL_GAP;
    let top = 0;
    for (const item of column) {
      item.x = BOX_WIDTH / 2 + item.column * (BOX_WIDTH + LABEL_WIDTH) / 2;
      item.y = top + (gap + item.height) / 2;
      top += gap + item.height;
    }
  };
  columns.forEach(stackColumn);
  // The barycentre heuristic reduces crossings: sort each column by its neighbours in the previous one, in alternate directions.
  for (let sweep = 0; sweep < SWEEP_COUNT; sweep++) {
    const step = sweep % 2 ? 1 : -1;
    for (const column of step > 0 ? columns : [...columns].reverse()) {
      const getBarycentre = item => getMean(item.neighbours.filter(other => other.column === item.column - step), other => other.y) || item.y;
      stackColumn(column.sort((a, b) => getBarycentre(a) - getBarycentre(b)));
    }
  }
  // Labels sort by both ends of their edge, which keeps the edges of one box from crossing.
  columns.forEach((column, index) => index % 2 && stackColumn(column.sort((a, b) => getMean(a.neighbours, item => item.y) - getMean(b.neighbours, item => item.y))));
  return { width: BOX_WIDTH + (columns.length - 1) * (BOX_WIDTH + LABEL_WIDTH) / 2, height };
}
