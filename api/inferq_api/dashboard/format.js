// Numbers and times as people read them.

export const number = (value) => value.toLocaleString(undefined, { maximumFractionDigits: value < 100 ? 1 : 0 });

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const bytes = (size) => (size < 2 ** 30 ? `${number(size / 2 ** 20)} MB` : `${number(size / 2 ** 30)} GB`);

export function duration(seconds) {
  if (seconds < 90) return `${number(seconds < 10 ? Math.max(seconds, 0) : Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export function moment(unixTime) {
  const date = new Date(unixTime * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, today ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}
