package openai

// ToolTypes lists the type of each of a request's tools.
func (r *Request) ToolTypes() (types []string) {
	tools := r.Field("tools")
	if isNull(tools) {
		return nil
	}
	for start, end := range items(tools, 0) {
		kind, _ := String(Member(tools[start:end], "type"))
		types = append(types, kind)
	}
	return types
}
