// The three diagnoses: whether the quota, the proxy or the broker is slowing clients.

import { STATE_TONES } from "../components.js";
import { tags } from "../dom.js";

const { article, div, h2, p } = tags;

/** @type {Record<State, (part: string) => string>} */
const HEADINGS = {
  ok: (part) => `Not the ${part}`,
  unknown: (part) => `The ${part}: unknown`,
  warning: (part) => `The ${part} needs attention`,
  slowing: (part) => `The ${part} is slowing clients`,
};

/** @param {Status} status @param {boolean} isStale */
export function renderVerdicts({ verdicts, is_suspended: isSuspended }, isStale) {
  const cards = verdicts.map(({ part, state: reportedState, text }) => {
    const state = isStale ? "unknown" : reportedState;
    const [tone, heading] =
      isSuspended && part === "quota" && state === "warning"
        ? ["suspended", "Quotas are suspended"]
        : [STATE_TONES[state], HEADINGS[state](part)];
    return article(
      { "data-key": part, class: `card verdict ${tone}` },
      h2(heading),
      p(isStale && "Last report: ", text),
    );
  });
  return div({ id: "verdicts", class: "cards" }, cards);
}
