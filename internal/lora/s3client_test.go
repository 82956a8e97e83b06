package lora

import (
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
)

// useProfiles stands in for the files in ~/.aws.
func useProfiles(t *testing.T, credentials, config string) {
	dir := t.TempDir()
	loratest.Write(t, dir, map[string][]byte{"credentials": []byte(credentials), "config": []byte(config)})
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", dir+"/credentials")
	t.Setenv("AWS_CONFIG_FILE", dir+"/config")
	t.Setenv("AWS_PROFILE", "")
}

func TestWebIdentityAndProfileCredentialsSignRequests(t *testing.T) {
	sts := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleWithWebIdentityResult>
			<Credentials><AccessKeyId>%s-as-%s</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
			<Expiration>%s</Expiration></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`,
			r.FormValue("WebIdentityToken"), r.FormValue("RoleArn"), time.Now().Add(time.Hour).Format(time.RFC3339))
	}))
	defer sts.Close()
	dir := t.TempDir()
	loratest.Write(t, dir, map[string][]byte{"token": []byte("pod\n"), "own": []byte("[profile own]\naws_access_key_id=from-own\naws_secret_access_key=s\n")})
	useProfiles(t, "[team]\naws_access_key_id=from-file\naws_secret_access_key=s\n", "[profile other]\naws_access_key_id=from-config\naws_secret_access_key=s\n")
	for key, env := range map[string]map[string]string{
		"pod-as-reader": {"AWS_WEB_IDENTITY_TOKEN_FILE": dir + "/token", "AWS_ROLE_ARN": "reader", "AWS_ENDPOINT_URL_STS": sts.URL},
		"from-file":     {"AWS_PROFILE": "team"},
		"from-config":   {"AWS_PROFILE": "other"},
		"from-own":      {"AWS_PROFILE": "own", "AWS_SHARED_CREDENTIALS_FILE": dir + "/own"},
	} {
		s3 := loratest.NewS3(t)
		env["AWS_ENDPOINT"], env["AWS_REGION"] = s3.URL, "eu-west-1"
		must(must(NewSources(SourceConfig{Env: envOf(env)})).Inspect(t.Context(), "a", s3.Put("a", loratest.Files(base, "w")), ""))
		if signed := s3.LastHeader("Authorization"); !strings.Contains(signed, "Credential="+key+"/") || !strings.Contains(signed, "eu-west-1") {
			t.Errorf("signed as %q, want %s", signed, key)
		}
	}
}

func TestABucketInAnotherRegionIsFollowedThere(t *testing.T) {
	for code, status := range map[string]int{"PermanentRedirect": http.StatusMovedPermanently, "AuthorizationHeaderMalformed": http.StatusBadRequest} {
		s3 := loratest.NewS3(t)
		var misdirected atomic.Int64
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.Header.Get("Authorization"), "/eu-north-1/s3/") {
				s3.ServeHTTP(w, r)
				return
			}
			misdirected.Add(1)
			w.Header().Set("X-Amz-Bucket-Region", "eu-north-1")
			http.Error(w, "<Error><Code>"+code+"</Code></Error>", status)
		}))
		defer server.Close()
		env := s3.Env()
		env["AWS_ENDPOINT_URL_S3"], env["AWS_REGION"] = server.URL, "us-west-2"
		v, err := must(NewSources(SourceConfig{Env: envOf(env)})).Inspect(t.Context(), "a", s3.Put("a", loratest.Files(base, "w")), "")
		check(t, err)
		// An agent starts with a download, not a listing.
		lease, err := NewFileStore(t.TempDir(), must(NewSources(SourceConfig{Env: envOf(env)})), 0).Acquire(t.Context(), v)
		check(t, err)
		if wantWeights(t, lease, "w"); misdirected.Load() != 2 {
			t.Errorf("%s: %d calls went to the wrong region, want one from each client", code, misdirected.Load())
		}
	}
}

func TestAPrivateAuthorityIsTrustedThroughItsBundle(t *testing.T) {
	s3, dir := loratest.NewS3(t), t.TempDir()
	server := httptest.NewTLSServer(s3)
	defer server.Close()
	loratest.Write(t, dir, map[string][]byte{"ca": pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), "empty": nil})
	uri, env := s3.Put("a", loratest.Files(base, "w")), s3.Env()
	inspect := func(bundle string) error {
		env["AWS_ENDPOINT_URL_S3"], env["AWS_CA_BUNDLE"] = server.URL, bundle
		_, err := must(NewSources(SourceConfig{Env: envOf(env)})).Inspect(t.Context(), "a", uri, "")
		return err
	}
	check(t, inspect(dir+"/ca"))
	wantRefusal(t, inspect(""), http.StatusBadGateway, "certificate")
	wantRefusal(t, inspect(dir+"/empty"), http.StatusBadGateway, "holds no PEM certificate")
}

func TestCredentialsThatCannotWorkAreNamed(t *testing.T) {
	useProfiles(t, "[team]\naws_access_key_id=a\naws_secret_access_key=s\n", "")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	defer server.Close()
	for cause, env := range map[string]map[string]string{
		"AWS_SECRET_ACCESS_KEY is not":   {"AWS_ACCESS_KEY_ID": "a"},
		"AWS_PROFILE taem":               {"AWS_PROFILE": "taem"},
		"they come from AWS_PROFILE":     {"AWS_PROFILE": "team"},
		"needs --lora-instance-metadata": {},
	} {
		env["AWS_ENDPOINT_URL_S3"] = server.URL
		_, err := must(NewSources(SourceConfig{Env: envOf(env)})).Inspect(t.Context(), "a", "s3://adapters/a", "")
		wantRefusal(t, err, http.StatusBadGateway, cause)
	}
}

func TestSettingsThatCannotWorkLeaveAPublicBucketReadable(t *testing.T) {
	useProfiles(t, "", "")
	for name, value := range map[string]string{"AWS_ACCESS_KEY_ID": "a", "AWS_PROFILE": "absent", "AWS_CA_BUNDLE": t.TempDir() + "/absent"} {
		s3 := loratest.NewS3(t)
		sources := must(NewSources(SourceConfig{Env: envOf(map[string]string{"AWS_ENDPOINT_URL_S3": s3.URL, name: value})}))
		if _, err := sources.Inspect(t.Context(), "a", s3.Put("a", loratest.Files(base, "w")), ""); err != nil {
			t.Errorf("with %s: %v", name, err)
		}
	}
}

func TestAContainersRoleIsAskedForOnlyWhenThatIsAllowed(t *testing.T) {
	var asked atomic.Int64
	metadata := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Add(1)
		fmt.Fprintf(w, `{"AccessKeyId":"role-of-%s","SecretAccessKey":"s","Token":"t","Expiration":%q}`,
			r.Header.Get("Authorization"), time.Now().Add(time.Hour).Format(time.RFC3339))
	}))
	defer metadata.Close()
	dir := t.TempDir()
	loratest.Write(t, dir, map[string][]byte{"token": []byte("pod")})
	useProfiles(t, "", "")
	// With just these variables, which are EKS Pod Identity's, minio asks the mock and no other address.
	t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", metadata.URL)
	t.Setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", dir+"/token")
	t.Setenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "")
	t.Setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "")
	for _, allowed := range []bool{false, true} {
		s3 := loratest.NewS3(t)
		sources := must(NewSources(SourceConfig{InstanceMetadata: allowed, Env: envOf(map[string]string{"AWS_ENDPOINT_URL_S3": s3.URL})}))
		must(sources.Inspect(t.Context(), "a", s3.Put("a", loratest.Files(base, "w")), ""))
		if signed := s3.LastHeader("Authorization"); strings.Contains(signed, "Credential=role-of-pod/") != allowed || (asked.Load() > 0) != allowed {
			t.Errorf("allowed %v: signed as %q, after %d lookups", allowed, signed, asked.Load())
		}
	}
}
