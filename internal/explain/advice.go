package explain

// advice is what helps against each cause, in the words of the table in docs/troubleshooting.md. Nothing helps against the others.
var advice = map[cause]string{
	diverged:          "put what varies, such as a timestamp, last",
	evicted:           "give the workers more cache, or a CPU tier",
	lostOnLoad:        "add workers, if it is frequent",
	holderUnavailable: "see kvrouter workers, and pin a request only where it needs that worker",
	otherSalt:         "share a salt where sharing is safe",
	workerProblem:     "apply the fix that kvrouter workers prints",
	notDelivered:      "run kvrouter doctor, if it is frequent",
	pullMissed:        "check the workers' peer addresses, if it is frequent",
	outsideWindow:     "nothing is needed: the next request that forks there hits",
	estimated:         "give the router the model's --tokenizer",
}

// Advice says what helps against a cause of misses. It is empty if nothing does.
func Advice(name string) string { return advice[cause(name)] }
