package openai

import "io"

// WriteOpening writes how a conversation began, in the same bytes on every route: its system prompt, what the user said
// before the first answer, and that answer's text. It reports whether there is a question, and whether it has been answered.
func (r *Request) WriteOpening(system, question, answer io.Writer) (asked, answered bool) {
	writeContent(system, r.Field("system"), false)
	messages := r.Field("messages")
	if r.Endpoint == Responses {
		writeContent(system, r.Field("instructions"), false)
		messages = r.Field("input")
		if text, ok := String(messages); ok {
			_, _ = io.WriteString(question, text) // hashes do not fail
			return true, false
		}
	}
	for start, end := range items(messages, 0) {
		message := messages[start:end]
		switch role, _ := String(Member(message, "role")); {
		case role == "user":
			writeContent(question, Member(message, "content"), true)
			asked = true
		case role == "system" || role == "developer":
			writeContent(system, Member(message, "content"), false)
		case asked:
			writeContent(answer, Member(message, "content"), false)
			return true, true
		}
	}
	return asked, false
}

// writeContent passes over the members that clients move between turns, such as cache_control.
func writeContent(to io.Writer, content []byte, withMedia bool) {
	text, _ := String(content)
	_, _ = io.WriteString(to, text)
	for start, end := range items(content, 0) {
		part := content[start:end]
		text, isText := String(Member(part, "text"))
		_, _ = io.WriteString(to, text)
		if isText || !withMedia {
			continue
		}
		for _, name := range []string{"image_url", "video_url", "audio_url", "input_audio", "source"} {
			media := Member(part, name)
			for _, value := range [][]byte{media, Member(media, "url"), Member(media, "data")} {
				text, _ := String(value)
				_, _ = io.WriteString(to, text)
			}
		}
	}
}
