// One request's explanation.

import { element, meter, pill, quiet, table } from './elements.js';
import { problemCard } from './fleet.js';
import { causeOf, clock, duration, whole } from './format.js';

const costTerms = [['queue', 'caution'], ['prefill', 'info'], ['decode', 'scope'], ['adapter', 'plain'], ['transfer', 'good']];

const section = (heading, keys, ...content) => element('section', element('div.heading', element('h3', heading), keys), content);

function facts(e) {
  return element('dl.facts', [
    ['Model', e.model || '–'], ['Tenant', e.tenant || '–'],
    ['Worker', e.worker_id ? `${e.worker_id} (${e.mode})` : '–'], ['Status', `${e.status} ${e.error_code}`],
    ...(e.prefill_worker_id ? [['Prefill worker', e.prefill_worker_id]] : []),
    ['Prompt tokens', whole(e.prompt_tokens)], ['Available on any worker', whole(e.available_tokens)],
    ['Predicted', whole(e.predicted_tokens)], ['Delivered', e.delivered_tokens == null ? 'not reported' : whole(e.delivered_tokens)],
    ['Received', clock(e.received_at)], ['Queued', duration(e.queued_seconds >= 0.0001 && e.queued_seconds)],
    ['First token', duration(e.first_token_seconds)], ['Done', duration(e.duration_seconds)],
  ].map(([name, value]) => element('div', element('dt.quiet', name), element('dd', value))));
}

function promptSection(e) {
  const reused = e.prompt_tokens - e.missed_tokens;
  const stretches = [
    { from_token: 0, tokens: reused, look: ['Reused', 'hit'], detail: `found in the cache of ${e.prefill_worker_id || e.worker_id}` },
    ...e.misses.map((miss) => ({ ...miss, look: causeOf(miss.cause) })),
  ].filter((stretch) => stretch.tokens > 0);
  return section('The prompt, from first token to last', [],
    meter('div.meter.tall', stretches.map((s) => [s.tokens / e.prompt_tokens, s.look[1]])),
    table([
      ['', (s) => pill(...s.look)], ['From', (s) => whole(s.from_token), 'number'], ['Tokens', (s) => whole(s.tokens), 'number'],
      ['', (s) => [s.detail, s.advice && element('p.quiet', `What helps: ${s.advice}.`)], 'prose.long'],
    ], stretches));
}

function attemptSection(attempts) {
  return section('Attempts', [], table([
    ['Worker', (a) => a.worker_id, 'name'],
    ['Outcome', (a) => [
      pill(a.outcome, a.outcome === 'served' ? 'good' : 'bad'), a.resumed && pill('resumed the stream', 'info'),
      a.trial && pill('trial', 'info'), a.ejected && pill('ejected for it', 'bad')], 'pills'],
    ['Sent', (a) => duration(a.sent_seconds), 'number'], ['Ended', (a) => duration(a.ended_seconds), 'number'],
  ], attempts));
}

function candidateSection(heading, candidates) {
  const dearest = Math.max(...candidates.map((c) => c.cost));
  const ranked = candidates.some((c) => c.dp_rank > 0);
  return section(heading, costTerms.map(([term, tone]) => element(`span.key.${tone}`, term)),
    element('div.rows', table([
      ['Worker', (c, i) => [ranked ? `${c.worker_id}, rank ${c.dp_rank} ` : `${c.worker_id} `, i === 0 && pill('chosen', 'good')], 'name'],
      ['Cached', (c) => whole(c.cached_tokens), 'number'],
      ...costTerms.map(([term]) => [term[0].toUpperCase() + term.slice(1), (c) => whole(c[`${term}_cost`]), 'number']),
      ['Cost', (c) => element('div.gauge.wide', meter('div.meter', costTerms.map(([term, tone]) => [c[`${term}_cost`] / dearest, tone])), element('b', whole(c.cost)))],
    ], candidates)));
}

export function explanation(e) {
  return [
    element('div',
      element('p.verdict', e.cut ? `its answer was cut, with the error ${e.error_code}.` : `${e.summary}.`),
      e.advice && !e.cut && element('p', quiet('What helps: '), `${e.advice}.`)),
    facts(e),
    e.attempt_details.some((a) => a.outcome !== 'served') && attemptSection(e.attempt_details),
    e.cause !== 'not_served' && promptSection(e),
    e.candidates.length > 0 && candidateSection('Candidates, and what each would cost', e.candidates),
    e.prefill_candidates.length > 0 && candidateSection('Candidates for the prefill leg', e.prefill_candidates),
    ...e.problems.map((problem) => problemCard({ ...problem, causes: [{ cause: problem.cause, workers: [e.prefill_worker_id || e.worker_id] }] })),
  ].filter(Boolean);
}
