package helm

import (
	"os"
	"testing"

	"go.yaml.in/yaml/v3"
)

const releasedValues = "testdata/released-values.yaml"

func readValues(t *testing.T, path string) (values object) {
	data, err := os.ReadFile(path)
	check(t, err)
	check(t, yaml.Unmarshal(data, &values))
	return values
}

func requireKeys(t *testing.T, path string, released, current object) {
	for key, value := range released {
		if _, ok := current[key]; !ok {
			t.Errorf("%s%s was released, and is gone from values.yaml", path, key)
		} else if inner, ok := value.(object); ok {
			currentInner, _ := current[key].(object)
			requireKeys(t, path+key+".", inner, currentInner)
		}
	}
}

// It needs no helm, so that "make test" runs it.
func TestEveryReleasedValueRemains(t *testing.T) {
	requireKeys(t, "", readValues(t, releasedValues), readValues(t, chart+"/values.yaml"))
}

func TestTheSchemaAdmitsEveryReleasedValue(t *testing.T) {
	if len(render(t, "r", "n", "--values="+releasedValues, vllm)) == 0 {
		t.Error("nothing was rendered")
	}
}
