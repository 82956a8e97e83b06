// The adapters, and the sides of canaries and aliases.

import { element, gauge, pill, quiet, table, titled } from './elements.js';
import { duration, percent, plural, whole } from './format.js';

export function adapterTable(adapters) {
  return table([
    ['Name', (a) => [`${a.name} `, a.canary && pill('canary', 'info'), a.problem && pill(a.problem, 'caution')], 'name'],
    ['Model', (a) => a.model, 'prose'],
    ['Version', (a) => (a.digest ? element('span.id', a.digest.slice(0, 8)) : quiet('preloaded'))],
    ['Loaded on', (a) => [
      a.failed > 0 && titled(a.error, pill(`${a.failed} failed`, 'bad')), a.loading > 0 && pill(`${a.loading} loading`, 'info'),
      ` ${plural(a.ready, 'worker')}`, a.min_workers > 0 && quiet(`, kept on ${a.min_workers}`)], 'number'],
  ], adapters);
}

export const sideTable = (sides) => table([
  ['Name', (s) => s.name, 'name'],
  ['Side', (s) => s.side, 'prose'],
  ['Share', (s) => gauge(s.share, 'info', `${+(100 * s.share).toFixed(1)}%`)],
  ['Requests', (s) => whole(s.requests), 'number'],
  ['Failed', (s) => (s.errors ? element('span.alarm', `${whole(s.errors)} (${percent(s.errors, s.requests)})`) : '0'), 'number'],
  ['Mean first token', (s) => duration(s.first_token_seconds), 'number'],
  ['Mean duration', (s) => duration(s.duration_seconds), 'number'],
], sides);
