package replay

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

// The plot's geometry, in pixels.
const (
	panelWidth, panelHeight = 380.0, 210.0
	cellWidth, cellHeight   = 470.0, 290.0
	plotLeft, plotTop       = 70.0, 120.0
)

// Okabe and Ito's colours, which stay apart for colour-blind readers.
var colours = []string{"#0072B2", "#D55E00", "#009E73", "#CC79A7"}

// A panel plots one figure against the rate.
type panel struct {
	title string
	value func(*Result) float64
	// top is where the axis ends; 0 fits it to the runs that meet the goal, since overload is off any scale.
	top            float64
	reference      float64
	referenceLabel string
}

// Plot draws the report's curves as SVG.
func (r *Report) Plot() []byte {
	panels := []panel{
		{"Requests that meet the SLO (%)", func(r *Result) float64 { return 100 * r.GoalMet }, 100, 100 * Attainment, "capacity"},
		{"Cache hit rate (%)", func(r *Result) float64 { return 100 * valueOr0(r.HitRate) }, 0, 100 * r.PooledHitRate, "one pooled cache"},
		{title: "Mean time to first token (s)", value: func(r *Result) float64 { return r.TTFTMean }},
		{title: "Mean time per output token (ms)", value: func(r *Result) float64 { return 1000 * r.TPOTMean }},
	}
	var svg bytes.Buffer
	const width, height = 2*cellWidth + 10, plotTop + 2*cellHeight - 25
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" viewBox="0 0 %[1]g %[2]g" font-family="sans-serif" font-size="12" fill="#222">`+"\n", width, height)
	fmt.Fprintf(&svg, `<rect width="%g" height="%g" fill="#fff"/>`+"\n", width, height)
	label(&svg, plotLeft, 34, `font-size="17" font-weight="bold"`,
		fmt.Sprintf("%d requests on %d simulated workers of %d cached tokens", r.Requests, r.Workers, r.CacheTokens))
	for i, p := range r.Policies {
		x := plotLeft + 215*float64(i)
		fmt.Fprintf(&svg, `<circle cx="%g" cy="60" r="5" fill="%s"/>`+"\n", x+5, colours[i%len(colours)])
		label(&svg, x+16, 65, `font-size="13"`, fmt.Sprintf("%s: %.2f/s", p.Policy, p.Capacity))
	}
	for i := range panels {
		fmt.Fprintf(&svg, `<g transform="translate(%g %g)">`+"\n", plotLeft+cellWidth*float64(i%2), plotTop+cellHeight*float64(i/2))
		panels[i].draw(&svg, r.Policies)
		svg.WriteString("</g>\n")
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}

func (p *panel) draw(svg *bytes.Buffer, policies []PolicyReport) {
	right, top := 0.0, p.reference*1.1
	for _, policy := range policies {
		for i := range policy.Curve {
			if right = max(right, policy.Curve[i].Rate); policy.Curve[i].Rate <= policy.Capacity {
				top = max(top, 1.2*p.value(&policy.Curve[i]))
			}
		}
	}
	if p.top > 0 {
		top = p.top
	}
	xStep, right := axis(right)
	yStep, top := axis(top)
	x := func(rate float64) float64 { return rate / right * panelWidth }
	y := func(value float64) float64 { return (1 - value/top) * panelHeight }

	label(svg, 0, -14, `font-size="14" font-weight="bold"`, p.title)
	label(svg, panelWidth/2, panelHeight+36, `text-anchor="middle"`, "requests a second")
	for tick := 0.0; tick < top+yStep/2; tick += yStep {
		fmt.Fprintf(svg, `<path d="M0 %.1fH%g" stroke="#ddd"/>`+"\n", y(tick), panelWidth)
		label(svg, -8, y(tick)+4, `text-anchor="end"`, fmt.Sprintf("%.4g", tick))
	}
	for tick := 0.0; tick < right+xStep/2; tick += xStep {
		label(svg, x(tick), panelHeight+18, `text-anchor="middle"`, fmt.Sprintf("%.4g", tick))
	}
	if p.reference > 0 {
		fmt.Fprintf(svg, `<path d="M0 %.1fH%g" stroke="#555" stroke-dasharray="5 4"/>`+"\n", y(p.reference), panelWidth)
		label(svg, panelWidth, y(p.reference)-5, `text-anchor="end" fill="#555"`, p.referenceLabel)
	}
	for i, policy := range policies {
		colour := colours[i%len(colours)]
		fmt.Fprintf(svg, `<polyline fill="none" stroke="%s" stroke-width="2" points="`, colour)
		var lastRate, last float64
		for j := range policy.Curve {
			rate, value := policy.Curve[j].Rate, p.value(&policy.Curve[j])
			if value > top { // the line ends where it leaves the panel
				fmt.Fprintf(svg, "%.1f,0", x(lastRate+(rate-lastRate)*(top-last)/(value-last)))
				break
			}
			fmt.Fprintf(svg, "%.1f,%.1f ", x(rate), y(value))
			lastRate, last = rate, value
		}
		fmt.Fprintf(svg, `"/><circle cx="%.1f" cy="%.1f" r="4" fill="%s"/>`+"\n", x(policy.Capacity), y(p.value(policy.AtCapacity)), colour)
	}
}

// axis returns a round step, and the first multiple of it that reaches most.
func axis(most float64) (step, end float64) {
	if most <= 0 {
		most = 1
	}
	unit := math.Pow(10, math.Floor(math.Log10(most/6)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if step = factor * unit; most/step <= 6 {
			break
		}
	}
	return step, step * math.Ceil(most/step)
}

func label(svg *bytes.Buffer, x, y float64, attributes, text string) {
	fmt.Fprintf(svg, `<text x="%.1f" y="%.1f" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(text))
}

func valueOr0(value *float64) float64 {
	if value == nil {
		return 0
	}
	return *value
}
