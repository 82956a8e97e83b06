// Figures and causes, in words.

export const whole = (n) => Math.round(n).toLocaleString('en');
export const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 }).format;
export const percent = (part, all) => (all > 0 ? `${Math.round((100 * part) / all)}%` : '–');
export const plural = (n, noun) => `${whole(n)} ${noun}${n === 1 ? '' : 's'}`;
export const clock = (time) => new Date(time).toLocaleTimeString('en-GB');
export const partOf = (count, all) => (count < all ? `${whole(count)} of ${whole(all)}` : '');

export function duration(seconds) {
  if (!seconds) return '–';
  if (seconds >= 1) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return `${+(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

// Each cause of a miss: its label and its tone.
const causes = {
  none: ['Full hit', 'good'],
  never_seen: ['Never seen', 'plain'],
  last_block: ['Last block', 'plain'],
  not_tracked: ['Not tracked', 'plain'],
  estimated: ['No tokenizer', 'plain'],
  cache_skipped: ['Cache skipped', 'plain'],
  outside_window: ['Outside window', 'info'],
  diverged: ['Diverged', 'info'],
  evicted: ['Evicted', 'caution'],
  lost_on_load: ['Lost on load', 'caution'],
  holder_unavailable: ['Holder unavailable', 'caution'],
  other_salt: ['Other salt', 'scope'],
  other_adapter: ['Other adapter', 'scope'],
  other_adapter_version: ['Other adapter version', 'scope'],
  pull_missed: ['Pull missed', 'bad'],
  not_delivered: ['Not delivered', 'bad'],
  worker_problem: ['Worker problem', 'bad'],
  not_served: ['Not served', 'bad'],
};
export const causeOf = (cause) => causes[cause] ?? [cause, 'plain'];
