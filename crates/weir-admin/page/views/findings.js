// Clients that misbehave, with the remedy and the rule that contains each.

import { renderContainButton } from "../actions.js";
import { renderBadge, renderEmptyState, renderOmittedCount, renderResource, renderTitle } from "../components.js";
import { tags } from "../dom.js";
import { formatDuration } from "../format.js";
import { joinParts, renderName } from "../names.js";
import { buildLink } from "../route.js";

const { a, article, code, div, h3, p, strong } = tags;

/** @param {Finding[]} findings @param {boolean} canOperate */
export const renderFindingCards = (findings, canOperate) =>
  findings.map((finding) => renderFindingCard(finding, canOperate));

/** @param {Finding} finding @param {boolean} canOperate */
function renderFindingCard(
  {
    kind,
    title,
    user,
    client_id,
    library,
    address,
    behavior,
    duration_seconds: seconds,
    remedy,
    command,
    change,
    warning,
    contained_by: containingRule,
  },
  canOperate,
) {
  // The names are in rule syntax, and a client's page needs literal ones.
  const isLiteral = !/[*\\]/.test(user + client_id);
  const name = isLiteral
    ? a({ href: buildLink("client", { user, client_id }) }, renderName(client_id))
    : renderName(client_id);
  const action = containingRule
    ? renderBadge("neutral", "Contained")
    : canOperate
      ? renderContainButton(change)
      : renderBadge("danger", "Not contained");
  return article(
    {
      "data-key": JSON.stringify([kind, user, client_id]),
      class: `card finding ${containingRule ? "neutral" : "danger"}`,
    },
    div({ class: "title" }, h3({ class: "accent" }, `${title}: ${behavior}`), action),
    p(joinParts(strong(name), renderName(user), library, address, `for ${formatDuration(seconds)}`)),
    p(remedy),
    containingRule
      ? p({ class: "muted" }, `Contained by the ${containingRule}`)
      : [code(command), warning && p({ class: "muted" }, warning)],
  );
}

/** @param {Context} context */
export const renderFindings = ({ status, canOperate }) => [
  renderTitle("Findings", "Behaviour that costs the brokers far more than its traffic needs"),
  renderResource(status, ({ findings, more_findings: moreCount }) => [
    findings.length ? renderFindingCards(findings, canOperate) : renderEmptyState("No findings."),
    renderOmittedCount(moreCount),
  ]),
];
