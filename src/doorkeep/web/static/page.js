// Untrusted text enters the page only as text nodes. The server's Content-Security-Policy forbids all HTML parsing.
const REFRESH_INTERVAL_MS = 1500;
const RECONNECT_DELAY_MS = 2000;
const CLICK_GUARD_MS = 600;
const RESUMABLE_STATUSES = ["interrupted", "failed", "limit", "unfinished"];
const VERDICT_LABELS = { allow: "Allowed", ask: "Asked", deny: "Refused" };
const DIFF_CLASSES = { "+": "added", "-": "removed" };
const QUOTED_LINE = /^ +│ (.*)/s;
const TIME_FORMAT = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };

let streamController;
let clickGuardTimer;
let latestRefreshId = 0;
let isOffline = false;

const getElement = (id) => document.getElementById(id);
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const getSelectedSessionId = () => (/^#[\w-]+$/.test(location.hash) ? location.hash.slice(1) : "");
const formatCost = (cost, currency) => (cost ? `, ${cost.toFixed(4)} ${currency}` : "");

function escapeBidiControls(text) {
  return text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (character) => `\\u${character.charCodeAt(0).toString(16)}`);
}

function setErrorMessage(message) {
  getElement("error-message").textContent = message;
}

// `properties` is an object of element properties, or a class name. Falsy `children` are skipped.
function createElement(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  for (const child of children.filter(Boolean)) {
    element.append(typeof child === "string" ? escapeBidiControls(child) : child);
  }
  return element;
}

async function sendRequest(path, body, signal) {
  const method = body ? "POST" : "GET";
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, { method, body: JSON.stringify(body), headers, signal });
  if (response.status === 401) {
    delete sessionStorage.token;
    renderPage();
    throw new Error("The server rejected the token.");
  }
  if (!response.ok) {
    const errorBody = await response.json().catch(() => ({}));
    throw new Error(errorBody.error ?? response.statusText);
  }
  return response;
}

async function fetchJson(path, body) {
  const response = await sendRequest(path, body);
  return response.json();
}

// Returns an event handler that ignores events while `action` is running, and displays the error if it fails.
function createActionHandler(action) {
  let isRunning = false;
  return async (event) => {
    event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    setErrorMessage("");
    await action(event).catch((error) => setErrorMessage(error.message));
    isRunning = false;
    refreshPage();
  };
}

// Updates the children of `parent` to match `items`, and returns whether any child was removed.
// The node of an unchanged item is reused, so it retains its focus and its input text.
function reconcileChildren(parent, items, buildNode, { appendOnly } = {}) {
  const keys = items.map((item) => JSON.stringify(item));
  const staleNodes = [...parent.children].filter((node) => !keys.includes(node.key));
  for (const node of staleNodes) node.remove();
  for (const [index, key] of keys.entries()) {
    if ([...parent.children].some((node) => node.key === key)) continue;
    const newNode = buildNode(items[index]);
    newNode.key = key;
    const nextSibling = appendOnly ? null : parent.children[index];
    parent.insertBefore(newNode, nextSibling ?? null);
  }
  return staleNodes.length > 0;
}

// If `hasPreview` is true, the last block of quoted lines is the preview, which is coloured as a diff.
function buildDetailLines(lines, hasPreview) {
  const quotedTexts = lines.map((line) => QUOTED_LINE.exec(line)?.[1]);
  const lastQuotedIndex = quotedTexts.findLastIndex((text) => text !== undefined);
  const previewHeadingIndex = quotedTexts.findLastIndex((text, index) => text === undefined && index < lastQuotedIndex);
  return quotedTexts.map((text, index) => {
    if (text === undefined) return createElement("div", "detail", lines[index].trim());
    const isDiffLine = hasPreview && index > previewHeadingIndex;
    const diffClass = isDiffLine ? DIFF_CLASSES[text[0]] : undefined;
    return createElement("div", `quoted ${diffClass ?? ""}`, text);
  });
}

function buildAnswerControls(request) {
  const noteInput = createElement("input", { placeholder: "Note to the model (optional)", ariaLabel: "Note to the model" });

  async function submitAnswer(approve) {
    if (getElement("inbox").ariaBusy === "true") return;
    const by = sessionStorage.name ? `${sessionStorage.name}, on the page` : "the page";
    await sendRequest(`runs/${request.session}/answers`, { calls: [request.id], approve, note: noteInput.value, by });
    getElement("inbox-heading").focus({ preventScroll: true });
  }

  const approveButton = createElement("button", "main", "Approve");
  approveButton.onclick = createActionHandler(() => submitAnswer(true));
  const denyButton = createElement("button", {}, "Deny");
  denyButton.onclick = createActionHandler(() => submitAnswer(false));
  return createElement("p", "row", noteInput, approveButton, denyButton);
}

function buildCommandHint(command, cwd) {
  const hint = `This session has another directory or configuration (it ran in ${cwd}). Run this command, or deny, in a terminal:`;
  return createElement("p", "", hint, createElement("div", "quoted", command));
}

function buildApprovalCard({ request, title, cwd, lines, command }) {
  const [heading, ...detailLines] = lines;
  return createElement(
    "article",
    { ariaLabel: heading },
    createElement("h3", "", heading),
    createElement("a", { href: `#${request.session}`, className: "dim" }, title || request.session),
    ...buildDetailLines(detailLines, Boolean(request.preview)),
    command ? buildCommandHint(command, cwd) : buildAnswerControls(request),
  );
}

function buildSessionRow({ session, status, title, updated }) {
  const updateTime = new Date(updated * 1000).toLocaleString([], TIME_FORMAT);
  return createElement(
    "a",
    { href: `#${session}` },
    createElement("b", status, status),
    createElement("span", "", title),
    createElement("time", "dim", updateTime),
  );
}

function renderApprovals(approvals) {
  const inbox = getElement("inbox");
  const hasRemovedCard = reconcileChildren(inbox, approvals, buildApprovalCard, { appendOnly: true });
  if (hasRemovedCard) {
    // Clicks are ignored briefly, because the next card has moved under the pointer.
    inbox.ariaBusy = "true";
    clearTimeout(clickGuardTimer);
    clickGuardTimer = setTimeout(() => (inbox.ariaBusy = "false"), CLICK_GUARD_MS);
  }
  const approvalCount = approvals.length;
  getElement("inbox-heading").textContent = approvalCount ? `Waiting for you (${approvalCount})` : "Waiting for you";
  document.title = approvalCount ? `(${approvalCount}) doorkeep` : "doorkeep";
}

function renderSessions(sessions) {
  const sessionList = getElement("sessions");
  reconcileChildren(sessionList, sessions, buildSessionRow);
  for (const anchor of sessionList.children) anchor.ariaCurrent = anchor.hash === location.hash;
}

function renderRunStatus(status) {
  const statusLabel = createElement("span", status ?? "", status);
  getElement("session-heading").replaceChildren(`Session ${getSelectedSessionId()} `, statusLabel);
  getElement("cancel").hidden = status !== "running";
  getElement("resume").hidden = !RESUMABLE_STATUSES.includes(status);
  getElement("continue").hidden = !status || status === "running";
}

async function refreshPage() {
  if (!sessionStorage.token) return;
  const refreshId = ++latestRefreshId;
  const sessionId = getSelectedSessionId();
  try {
    const [approvals, sessions, runState] = await Promise.all([
      fetchJson("approvals"),
      fetchJson("runs"),
      // `streamEvents` reports an error for the selected session, so it is ignored here.
      sessionId ? fetchJson(`runs/${sessionId}`).catch(() => undefined) : undefined,
    ]);
    if (refreshId !== latestRefreshId) return;
    renderApprovals(approvals);
    renderSessions(sessions);
    renderRunStatus(runState?.status);
    if (isOffline) setErrorMessage("");
    isOffline = false;
  } catch (error) {
    isOffline = error instanceof TypeError;
    setErrorMessage(isOffline ? "The server is unreachable. Retrying." : error.message);
  }
}

function buildTextBlocks(blocks) {
  return blocks
    .filter((block) => block.type === "text" && block.text)
    .map((block) => createElement("p", block.source === "attachment" ? "quoted" : "text", block.text));
}

function appendTimelineItem(...children) {
  return getElement("timeline").appendChild(createElement("li", "", ...children));
}

// Renders the events of one session, and its usage totals.
class Timeline {
  #elementsByCallId = new Map();
  #costByCurrency = new Map();
  #stepCount = 0;
  #tokenCount = 0;
  #earlierRunSeconds = 0;
  #currentRunSeconds = 0;
  #pauseItem;

  #handlers = {
    text_delta: (event) => this.#renderTextDelta(event),
    tasked: (entry) => this.#renderTask(entry),
    replied: (entry) => this.#renderReply(entry),
    call: ({ use }) => this.#renderToolUse(use),
    decided: (entry) => this.#renderDecision(entry),
    answered: (entry) => this.#renderAnswer(entry),
    finished: (entry) => this.#renderResult(entry),
    spent: (entry) => appendTimelineItem(createElement("b", "", "A request without a reply"), this.#recordUsage(entry)),
    noted: ({ text }) => appendTimelineItem(createElement("b", "", "doorkeep, to the model"), createElement("p", "text dim", text)),
    compacted: () => appendTimelineItem(createElement("span", "dim", "The conversation was compacted for the model.")),
    ended: (entry) => this.#renderEnd(entry),
  };

  handleEvent(event) {
    if (event.type !== "text_delta") getElement("partial-reply").replaceChildren();
    this.#handlers[event.type]?.(event);
    const costs = [...this.#costByCurrency].map(([currency, cost]) => formatCost(cost, currency)).join("");
    const seconds = this.#earlierRunSeconds + this.#currentRunSeconds;
    getElement("totals").textContent = `${this.#tokenCount.toLocaleString()} tokens${costs}, ${seconds.toFixed(1)} s`;
  }

  // Adds the entry's usage to the totals, and returns an element that displays it.
  #recordUsage({ usage, cost, currency }) {
    this.#tokenCount += usage.input_tokens + usage.output_tokens;
    this.#costByCurrency.set(currency, (this.#costByCurrency.get(currency) ?? 0) + cost);
    const tokenSummary = `${usage.input_tokens.toLocaleString()} tokens in, ${usage.output_tokens.toLocaleString()} out`;
    return createElement("span", "dim", ` ${tokenSummary}${formatCost(cost, currency)}`);
  }

  #renderTextDelta({ text, first: isFirst }) {
    const partialReply = getElement("partial-reply");
    if (isFirst) partialReply.replaceChildren();
    partialReply.append(escapeBidiControls(text));
  }

  #renderTask({ blocks }) {
    this.#stepCount = 0;
    this.#earlierRunSeconds += this.#currentRunSeconds;
    this.#currentRunSeconds = 0;
    appendTimelineItem(createElement("b", "", "Task"), ...buildTextBlocks(blocks));
  }

  #renderReply(entry) {
    const { blocks } = entry.message;
    this.#stepCount += 1;
    appendTimelineItem(createElement("b", "", `Step ${this.#stepCount}`), this.#recordUsage(entry), ...buildTextBlocks(blocks));
    for (const toolUse of blocks.filter((block) => block.type === "tool_use")) this.#renderToolUse(toolUse);
  }

  #renderToolUse(toolUse) {
    const nameLabel = createElement("b", "", toolUse.name);
    const statusLine = createElement("div", "");
    const item = appendTimelineItem(nameLabel, createElement("div", "quoted", JSON.stringify(toolUse.arguments)), statusLine);
    this.#elementsByCallId.set(toolUse.id, { nameLabel, statusLine, item });
  }

  #renderDecision({ call_id, server, tool, verdict, reason }) {
    this.#pauseItem?.remove(); // The run has resumed, and its calls' outcomes are displayed above this item.
    const { nameLabel, statusLine } = this.#elementsByCallId.get(call_id);
    nameLabel.textContent = escapeBidiControls(`${server}.${tool}`);
    const className = verdict === "ask" ? "ask" : "dim";
    statusLine.replaceChildren(createElement("span", className, `${VERDICT_LABELS[verdict]} because ${reason}`));
  }

  #renderAnswer({ call_id, answer }) {
    const { statusLine } = this.#elementsByCallId.get(call_id);
    const label = answer.approved ? "Approved" : "Denied";
    statusLine.replaceChildren(createElement("span", "dim", `${label} (${answer.by})`));
  }

  #renderResult({ result, outcome, seconds }) {
    const { item } = this.#elementsByCallId.get(result.call_id);
    const text = result.text.replace(/^<tool_output .*\n|\n<\/tool_output>/g, "");
    const summary = createElement("summary", outcome, `${outcome}, ${seconds.toFixed(1)} s`);
    item.append(createElement("details", "", summary, createElement("div", "quoted", text)));
  }

  #renderEnd({ status, error, output, seconds }) {
    this.#currentRunSeconds = seconds;
    const item = appendTimelineItem(createElement("b", status, status), createElement("span", "dim", ` after ${seconds.toFixed(1)} s`));
    if (error) item.append(createElement("p", "text", error));
    const isStructured = output !== null && typeof output !== "string";
    if (isStructured) item.append(createElement("div", "quoted", JSON.stringify(output, null, 2)));
    this.#pauseItem = status === "paused" ? item : undefined;
    refreshPage();
  }
}

// EventSource cannot send an Authorization header, and the token must not be part of a URL.
async function* readServerSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const chunk = await reader.read();
    if (chunk.done) return;
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

async function streamEvents(sessionId, signal) {
  const timeline = new Timeline();
  let lastPosition = -1;
  while (!signal.aborted) {
    try {
      const response = await sendRequest(`runs/${sessionId}/events?follow=true&after=${lastPosition}`, undefined, signal);
      for await (const event of readServerSentEvents(response)) {
        if (signal.aborted) return;
        if (event.type !== "text_delta") lastPosition += 1;
        try {
          timeline.handleEvent(event);
        } catch (error) {
          // Rethrown as an Error, because the handler below treats a TypeError as a network failure.
          throw new Error(`Cannot display the "${event.type}" entry: ${error.message}`, { cause: error });
        }
      }
    } catch (error) {
      const isNetworkError = error instanceof TypeError;
      if (!signal.aborted && !isNetworkError) {
        setErrorMessage(error.message);
        return;
      }
    }
    await sleep(RECONNECT_DELAY_MS);
  }
}

function renderPage() {
  const hasToken = Boolean(sessionStorage.token);
  const sessionId = hasToken ? getSelectedSessionId() : "";
  streamController?.abort();
  streamController = new AbortController();
  getElement("login").hidden = hasToken;
  document.querySelector("main").hidden = !hasToken;
  getElement("session").hidden = !sessionId;
  for (const id of ["timeline", "partial-reply", "totals"]) getElement(id).replaceChildren();
  if (sessionId) {
    streamEvents(sessionId, streamController.signal);
    getElement("session-heading").focus();
  } else {
    getElement(hasToken ? "inbox-heading" : "token").focus();
  }
  refreshPage();
}

async function submitLogin() {
  sessionStorage.token = getElement("token").value.trim();
  sessionStorage.name = getElement("name").value.trim();
  getElement("login").reset();
  renderPage();
}

async function submitTask(event) {
  const path = event.submitter?.id === "continue" ? `runs/${getSelectedSessionId()}` : "runs";
  const runState = await fetchJson(path, { task: getElement("task").value, typed: true });
  location.hash = runState.session;
  getElement("task").value = "";
}

getElement("login").onsubmit = createActionHandler(submitLogin);
getElement("task-form").onsubmit = createActionHandler(submitTask);
getElement("task").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) getElement("task-form").requestSubmit();
};
getElement("cancel").onclick = createActionHandler(() => sendRequest(`runs/${getSelectedSessionId()}/cancel`, {}));
getElement("resume").onclick = createActionHandler(() => sendRequest(`runs/${getSelectedSessionId()}`, {}));
window.onhashchange = renderPage;

renderPage();
while (true) {
  await sleep(REFRESH_INTERVAL_MS);
  await refreshPage();
}
