package call

// Account is what usage is counted by. Past a bound, its adapter and then its tenant are "(other)".
type Account struct {
	Tenant  string `json:"tenant"`
	Model   string `json:"model"`
	Adapter string `json:"adapter"` // empty for the base model
}

// UsageRow is what one account has used on this replica.
type UsageRow struct {
	Account
	Requests        int `json:"requests"`
	Refused         int `json:"refused"` // with a 429
	PromptTokens    int `json:"prompt_tokens"`
	CachedTokens    int `json:"cached_tokens"`
	OutputTokens    int `json:"output_tokens"`
	EstimatedTokens int `json:"estimated_tokens"` // the part of the prompts' and the outputs' that no engine counted
}
