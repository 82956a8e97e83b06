package worker

// Waiting is the heartbeat of an agent whose engine has yet to answer, and so has no Status.
type Waiting struct {
	ID, URL string
	Model   string // empty unless the agent was told it
	Cause   string // why the latest try failed

	// These are as in Status.
	Agent    string
	InRouter bool
}
