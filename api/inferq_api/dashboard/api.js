// Calls to the gateway. Paths are relative, so that a proxy may put the page under a prefix.

// Several gateways may share an origin, each under its own prefix.
const KEY_ITEM = `inferq.key:${location.pathname}`;

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (value) => sessionStorage.setItem(KEY_ITEM, value),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

/** Resolves to a successful response. A refusal throws an error that has its `status`. */
export async function call(path, { headers, ...options } = {}) {
  const authorization = key.get() && { Authorization: `Bearer ${key.get()}` };
  const response = await fetch(`v1/${path}`, {
    ...options,
    headers: { ...headers, ...authorization },
    cache: "no-store",
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The gateway answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return (await call(given.size ? `${path}?${given}` : path, { signal: AbortSignal.timeout(30_000) })).json();
}

export async function post(path, body) {
  return (await call(path, { method: "POST", body: body && JSON.stringify(body) })).json();
}

export async function objectUrl(path) {
  return URL.createObjectURL(await (await call(path)).blob());
}
