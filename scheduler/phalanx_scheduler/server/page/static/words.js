// Numbers, times and names as people read them.

const NUMBERS = new Intl.NumberFormat("en");
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

export const number = (value) => NUMBERS.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const unix = (text) => Date.parse(text) / 1000;
export const spaced = (name) => name.replace(/[-_]/g, " ");
export const jobLink = (id) => `#job=${id}`;
export const nodeLink = (name) => `#node=${encodeURIComponent(name)}`;

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days) return `${days}d ${hours}h`;
  if (hours) return `${hours}h ${minutes}m`;
  if (minutes) return `${minutes}m ${whole % 60}s`;
  return seconds > 0 && seconds < 1 ? "<1s" : `${whole}s`;
}

export function moment(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return `${isToday ? "" : `${DAY.format(date)} `}${CLOCK.format(date)}`;
}

export function power(watts) {
  if (watts >= 1e6) return `${(watts / 1e6).toFixed(1)} MW`;
  return watts >= 1e3 ? `${(watts / 1e3).toFixed(1)} kW` : `${Math.round(watts)} W`;
}
