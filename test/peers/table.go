//go:build linux

package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// figures holds the samples of one measure, by case and router.
type figures struct {
	cases   []string // in order of first use
	samples map[[2]string][]float64
}

func (f *figures) add(name, router string, samples ...float64) {
	if f.samples == nil {
		f.samples = map[[2]string][]float64{}
	}
	if !slices.Contains(f.cases, name) {
		f.cases = append(f.cases, name)
	}
	f.samples[[2]string{name, router}] = append(f.samples[[2]string{name, router}], samples...)
}

// percentile is by nearest rank, and NaN if there is no sample.
func (f *figures) percentile(name, router string, percent float64) float64 {
	sorted := slices.Sorted(slices.Values(f.samples[[2]string{name, router}]))
	if len(sorted) == 0 {
		return math.NaN()
	}
	return sorted[max(0, int(math.Ceil(percent/100*float64(len(sorted))))-1)]
}

func (f *figures) median(name, router string) float64 { return f.percentile(name, router, 50) }

// beside shows a router's median and, for a peer, its ratio to ours.
func (f *figures) beside(format string) func(name, router string) string {
	return f.besideAt(50, format)
}

func (f *figures) besideAt(percent float64, format string) func(name, router string) string {
	return func(name, router string) string {
		figure := f.percentile(name, router, percent)
		cell := fmt.Sprintf(format, figure)
		if ratio := figure / f.percentile(name, ours, percent); router != ours && !math.IsNaN(ratio) {
			cell += fmt.Sprintf(" (%.2fx)", ratio)
		}
		return cell
	}
}

// widestSpread is the largest gap between two rounds of one figure, in percent of its median.
func (f *figures) widestSpread() (widest float64) {
	for key, samples := range f.samples {
		if median := f.median(key[0], key[1]); median > 0 {
			widest = max(widest, 100*(slices.Max(samples)-slices.Min(samples))/median)
		}
	}
	return widest
}

func printTable(title string, cases []string, routers []contender, cell func(name, router string) string) {
	heads := []string{""}
	for _, c := range routers {
		heads = append(heads, c.name)
	}
	fmt.Printf("\n%s\n\n", title)
	printHeads(heads...)
	for _, name := range cases {
		cells := []string{name}
		for _, c := range routers {
			cells = append(cells, cell(name, c.name))
		}
		printRow(cells...)
	}
}

func printHeads(heads ...string) {
	printRow(heads...)
	printRow(slices.Repeat([]string{"---"}, len(heads))...)
}

func printRow(cells ...string) { fmt.Println("|", strings.Join(cells, " | "), "|") }
