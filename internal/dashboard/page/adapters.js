// The adapters.

import { element, pill, quiet, table, titled } from './elements.js';
import { plural } from './format.js';

export function adapterTable(adapters) {
  return table([
    ['Name', (a) => a.name, 'name'],
    ['Model', (a) => a.model, 'prose'],
    ['Version', (a) => (a.digest ? element('span.id', a.digest.slice(0, 8)) : quiet('preloaded'))],
    ['Loaded on', (a) => [
      a.failed > 0 && titled(a.error, pill(`${a.failed} failed`, 'bad')), a.loading > 0 && pill(`${a.loading} loading`, 'info'),
      ` ${plural(a.ready, 'worker')}`], 'number'],
  ], adapters);
}
