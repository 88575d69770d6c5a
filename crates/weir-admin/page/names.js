// The names of clients and tenants, their links, and lines that consist of several.

import { escapeCharacter, tags } from "./dom.js";
import { buildLink } from "./route.js";

const { a, bdi, div, span } = tags;

/** Renders a name whole, with leading and trailing spaces escaped, so that different names look different. @param {string} name */
export const renderName = (name) =>
  name === ""
    ? span({ class: "placeholder" }, "(empty)")
    : bdi(
        { class: "name" },
        name.replace(/^\s+|\s+$/g, (spaces) => [...spaces].map(escapeCharacter).join("")),
      );

/** @param {ClientName} client */
export const renderClientLink = ({ user, client_id }) => [
  a({ class: "primary", href: buildLink("client", { user, client_id }) }, renderName(client_id)),
  div({ class: "muted" }, renderName(user)),
];

/** @param {string} tenant */
export const renderTenantLink = (tenant) => tenant && a({ href: buildLink("tenant", { tenant }) }, renderName(tenant));

/** Renders the parts that are present, separated by dots. @param {...Content} parts */
export const joinParts = (...parts) => parts.filter(Boolean).map((part, index) => [index > 0 && " · ", part]);
