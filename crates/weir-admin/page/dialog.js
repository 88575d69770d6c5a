// The confirmation dialog of an action, and the toast with its result.

import { sendRequest } from "./api.js";
import { renderBanner, renderButton } from "./components.js";
import { getElement, patchChildren, readFields, tags } from "./dom.js";
import { invalidateResources } from "./resources.js";

/** @import { ApiError } from "./api.js" */

const { button, dd, div, dl, dt, form, h2, input, label, span, strong } = tags;

const PREVIEW_DELAY_MS = 250;
const MAX_REASON_CHARS = 200;
/** The author in the history, beside the token's name and the browser's address. */
const AUTHOR = "console";

/** Warnings that state what applies later, and are not problems. */
const NOTE_KINDS = ["hidden", "fallback"];

const dialog = /** @type {HTMLDialogElement} */ (getElement("dialog"));
/** @type {ActionDialog | undefined} */
let currentDialog;

/** @param {Action} action */
export function openDialog(action) {
  showToast([]);
  patchChildren(dialog, []);
  currentDialog = new ActionDialog(action);
  currentDialog.showDialog();
}

export function closeDialogAndToast() {
  dialog.close();
  showToast([]);
}

/** Replaces the toast. It stays until it is dismissed. @param {Content} content */
export const showToast = (content) => patchChildren(getElement("toast"), content);

/** @param {Tone} tone @param {Content} content */
export const renderDismissibleBanner = (tone, content) =>
  renderBanner(
    tone,
    content,
    renderButton("Dismiss", () => showToast([])),
  );

class ActionDialog {
  #action;
  /** @type {Fields} */
  #fields = {};
  /** The server's simulation of the request, or its error. Undefined while it is computed. @type {Effects | ApiError | undefined} */
  #preview;
  #previewedJson = "";
  #previewTimer = 0;
  /** @type {string | undefined} */
  #error;
  #isSubmitting = false;

  /** @param {Action} action */
  constructor(action) {
    this.#action = action;
  }

  showDialog() {
    patchChildren(dialog, this.#renderForm([]));
    dialog.showModal();
    this.#handleInput();
    dialog.querySelector("input")?.focus();
    dialog.querySelector("input")?.select();
  }

  #handleInput() {
    this.#fields = readFields(/** @type {HTMLFormElement} */ (dialog.firstElementChild));
    const body = this.#action.buildBody(this.#fields);
    const json = body && this.#action.path === "quotas" ? JSON.stringify(body) : "";
    if (json !== this.#previewedJson) {
      [this.#preview, this.#previewedJson] = [undefined, json];
      clearTimeout(this.#previewTimer);
      if (body) this.#previewTimer = setTimeout(() => this.#loadPreview(body), PREVIEW_DELAY_MS);
    }
    this.#error = undefined;
    this.#renderDialog();
  }

  /** @param {object} body */
  async #loadPreview(body) {
    const preview = await fetchEffects({ ...body, dry_run: true });
    if (JSON.stringify(body) === this.#previewedJson) this.#preview = preview;
    this.#renderDialog();
  }

  async #submitAction() {
    if (this.#isSubmitting) return;
    const { path, buildBody, describeResult } = this.#action;
    const fields = this.#fields;
    const body = { ...buildBody(fields), by: AUTHOR, reason: fields.reason.trim() };
    [this.#isSubmitting, this.#error] = [true, undefined];
    this.#renderDialog();
    try {
      const response = await sendRequest(path, { body });
      const localCause = response.headers.get("weir-local-change");
      const result = describeResult(fields, await response.json());
      const renderResult = () => [
        renderDismissibleBanner("neutral", strong(result)),
        localCause !== null && renderBanner("warning", localCause),
      ];
      if (currentDialog === this) dialog.close();
      invalidateResources();
      showToast(renderResult());
      const effects = path === "quotas" && (await fetchEffects(body));
      // The operator may have dismissed the toast, or begun another action.
      if (effects && currentDialog === this && getElement("toast").hasChildNodes())
        showToast([renderResult(), renderWarnings(effects)]);
    } catch (error) {
      const { message, status } = /** @type {ApiError} */ (error);
      this.#error = status ? message : `${message} The change may or may not have been applied; check the history.`;
      if (!dialog.open || currentDialog !== this) showToast(renderDismissibleBanner("danger", this.#error));
    }
    this.#isSubmitting = false;
    this.#renderDialog();
  }

  #renderDialog() {
    if (currentDialog !== this) return;
    const preview = this.#preview;
    const sharing = preview && "sharing" in preview ? preview.sharing.join(" ") : "";
    const summary = [...this.#action.summarize(this.#fields), ["Scope", sharing]].filter(([, content]) => content);
    const isChecking = this.#previewedJson !== "" && !preview;
    const warnings = this.#error
      ? renderBanner("danger", this.#error)
      : isChecking
        ? div({ class: "muted" }, "Checking the effect…")
        : preview && [renderWarnings(preview), renderNotes(preview)];
    const review = [
      dl(
        { class: "summary" },
        summary.map(([term, content]) => [dt(term), dd(content)]),
      ),
      div({ id: "effects", class: "banners", role: "status" }, warnings),
    ];
    patchChildren(dialog, this.#renderForm(review));
  }

  /** @param {Content} review */
  #renderForm(review) {
    const { title, tone, renderFields } = this.#action;
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      this.#submitAction();
    };
    return form(
      { oninput: () => this.#handleInput(), onchange: () => this.#handleInput(), onsubmit },
      h2({ id: "dialog-title" }, title),
      renderFields?.(this.#fields),
      label(
        { "data-key": "reason" },
        span("Reason, for the history"),
        input({ name: "reason", required: true, pattern: ".*\\S.*", maxlength: MAX_REASON_CHARS, autocomplete: "off" }),
      ),
      review,
      div(
        { class: "buttons", "data-key": "buttons" },
        renderButton("Cancel", () => dialog.close()),
        button({ class: `submit ${tone}`, "aria-disabled": String(this.#isSubmitting) }, title),
      ),
    );
  }
}

/** @param {object} body @returns {Promise<Effects | ApiError>} */
const fetchEffects = (body) =>
  sendRequest("effects", { body })
    .then((response) => response.json())
    .catch((error) => error);

/** @param {Effects | ApiError} effects */
const renderNotes = (effects) =>
  "warnings" in effects &&
  effects.warnings.map(({ kind, text }) => NOTE_KINDS.includes(kind) && div({ class: "muted" }, text));

/** @param {Effects | ApiError} effects */
function renderWarnings(effects) {
  if (effects instanceof Error)
    return renderBanner(
      effects.status === 400 ? "danger" : "unknown",
      effects.status === 400 ? effects.message : `The effect is unknown: ${effects.message}`,
    );
  return [
    effects.warnings.map(({ kind, text }) => !NOTE_KINDS.includes(kind) && renderBanner("warning", text)),
    effects.more_warnings > 0 && renderBanner("warning", `${effects.more_warnings} more warnings.`),
  ];
}
