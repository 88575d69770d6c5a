// The view and its parameters are in the URL's fragment, as in `#/clients?search=orders`, so a link can be shared.

/** @param {Params} params */
export function formatQuery(params) {
  const entries = Object.entries(params).flatMap(([name, value]) => (value == null ? [] : [[name, String(value)]]));
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

/** @returns {Route} */
export function getRoute() {
  const [, view, query] = /^#?\/?([^?]*)(.*)$/s.exec(location.hash) ?? [];
  return { view: view || "overview", params: Object.fromEntries(new URLSearchParams(query)) };
}

/** Returns a link to `view`. It keeps the selected proxy unless `params` sets one. @param {string} view @param {Params} [params] */
export const buildLink = (view, params) => `#/${view}${formatQuery({ proxy: getRoute().params.proxy, ...params })}`;

/** Returns a link to the current view with `params` changed. @param {Params} params */
export function buildModifiedLink(params) {
  const route = getRoute();
  return buildLink(route.view, { ...route.params, ...params });
}

/** Sets parameters without adding a history entry. An empty value removes its parameter. @param {Fields} params */
export const setParams = (params) =>
  location.replace(
    buildModifiedLink(Object.fromEntries(Object.entries(params).map(([name, value]) => [name, value || undefined]))),
  );
