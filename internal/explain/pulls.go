package explain

import pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"

// describeWithPulls is describe, with what each attempt was to copy from another worker.
func (e *entry) describeWithPulls() *pb.ExplainRequestResponse {
	out := e.describe()
	for i := range e.attempts {
		if pull := &e.attempts[i].Pull; pull.Source != "" {
			out.AttemptDetails[i].Pull = &pb.ExplainedPull{
				WorkerId: pull.Source, DpRank: uint32(pull.Rank), Outcome: string(pull.Outcome),
				Tokens: uint32(pull.Tokens), DeliveredTokens: uint32(pull.Delivered),
			}
		}
	}
	return out
}
