
// The queue and the batches, once a second.

const FINISHED_BATCHES_SHOWN = 3;
const isUnderWay = (batch) => ["validating", "in_progress", "cancelling"].includes(batch.status);
const batchRows = new Map();

async function download(fileId, name) {
  const href = URL.createObjectURL(await (await call(`v1/files/${fileId}/content`)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

function newBatchRow(batch) {
  const element = add(byId("batches"), "div", "batch");
  const row = { element, status: batch.status, text: add(element, "span", "faint") };
  if (batch.output_file_id) addButton(element, "Results", () => download(batch.output_file_id, `${batch.id}.jsonl`));
  if (batch.error_file_id) addButton(element, "Failures", () => download(batch.error_file_id, `${batch.id}.errors.jsonl`));
  if (!isUnderWay(batch)) return row;
  const cancel = () => confirm("Cancel this batch? Its results so far are kept.") && call(`v1/batches/${batch.id}/cancel`, { method: "POST" });
  addButton(element, "Cancel", cancel);
  return { ...row, progress: add(element, "progress") };
}

function describeBatch({ id, status, request_counts: counts, seconds_left: seconds, errors }) {
  const name = `Batch ${id.slice(-6)}`;
  const [bad] = errors?.data ?? [];
  if (bad) return `${name} failed${bad.line ? ` at line ${bad.line}` : ""}: ${bad.message}`;
  const done = `${counts.completed} of ${counts.total} done${counts.failed ? `, ${counts.failed} failed` : ""}`;
  if (status !== "in_progress") return `${name}: ${status}${counts.total ? `, ${done}` : ""}`;
  return `${name}: ${done}, ${seconds === null ? "time left not known yet" : `about ${duration(seconds)} left`}`;
}

// A row stays while its status does, so that its buttons can be pressed.
function showBatches(all) {
  const shown = [...all.filter(isUnderWay), ...all.filter((batch) => !isUnderWay(batch)).slice(0, FINISHED_BATCHES_SHOWN)];
  for (const [id, row] of batchRows) {
    if (shown.some((batch) => batch.id === id && batch.status === row.status)) continue;
    row.element.remove();
    batchRows.delete(id);
  }
  for (const batch of shown) {
    if (!batchRows.has(batch.id)) batchRows.set(batch.id, newBatchRow(batch));
    const { text, progress } = batchRows.get(batch.id);
    const { completed, failed, total } = batch.request_counts;
    text.textContent = describeBatch(batch);
    if (progress && total > 0) progress.value = (completed + failed) / total;
  }
}

async function describeState(metrics) {
  const counts = `${metrics.running_sequences} running, ${metrics.waiting_requests} waiting`;
  const { fault } = metrics.fault ? await callJson("health", { anyStatus: true }) : {};
  if (fault) return `All work is held: ${fault}`;
  if (metrics.model_loaded) return counts;
  return metrics.waiting_requests ? "loading the model" : "resting; the next message loads the model";
}

async function watch(before) {
  let now;
  try {
    now = await readMetrics();
    plot(before ?? { seconds: 0 }, now);
    byId("state").textContent = await describeState(now);
    byId("model").textContent ||= (await callJson("v1/models")).data[0].id;
    showBatches((await callJson("v1/batches?limit=100")).data);
    await listConversations();
  } catch (error) {
    byId("state").textContent = error.status ? error.message : "the server cannot be reached";
  }
  setTimeout(watch, 1000, now);
}
watch();
