// Command resolver is an example of an adapter resolver for kvrouter.
//
// The router sends GET /resolve?name=NAME for a model that it does not know. A
// resolver answers 200 with the adapter's location, 404 if it does not know the
// name either, and anything else if it cannot tell. This one reads a JSON file;
// replace lookUp to ask a database or a model registry.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"net/http"
	"os"
	"time"
)

type location struct {
	URI       string `json:"uri"`
	BaseModel string `json:"base_model,omitempty"`
}

// lookUp reads the table for each call, so that an edit needs no restart.
func lookUp(table, name string) (found location, known bool, err error) {
	data, err := os.ReadFile(table)
	if err != nil {
		return location{}, false, err
	}
	var locations map[string]location
	err = json.Unmarshal(data, &locations)
	found, known = locations[name]
	return found, known, err
}

func handler(table string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /resolve", func(w http.ResponseWriter, r *http.Request) {
		// The name comes from a client. Never build a path or a query from it unescaped.
		found, known, err := lookUp(table, r.FormValue("name"))
		switch {
		case err != nil:
			log.Print(err)
			http.Error(w, "the table cannot be read", http.StatusInternalServerError)
		case !known:
			http.NotFound(w, r)
		default:
			w.Header().Set("Content-Type", "application/json")
			if err := json.NewEncoder(w).Encode(found); err != nil {
				log.Print(err)
			}
		}
	})
	return mux
}

func main() {
	listen := flag.String("listen", "127.0.0.1:8090", "address to serve on")
	table := flag.String("table", "adapters.json", "JSON file that maps names to locations")
	flag.Parse()
	log.Printf("kvrouter serve --lora-resolver http://%s/resolve", *listen)
	server := &http.Server{Addr: *listen, Handler: handler(*table), ReadHeaderTimeout: 5 * time.Second}
	log.Fatal(server.ListenAndServe())
}
