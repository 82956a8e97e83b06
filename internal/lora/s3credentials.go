package lora

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync/atomic"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

// s3Credentials follows the order of AWS's own tools, and says in words which source it took.
// With none that works, requests go unsigned, which a public bucket allows.
func s3Credentials(config SourceConfig, region string) (_ *credentials.Credentials, source func() string) {
	env := config.Env
	if id := env("AWS_ACCESS_KEY_ID"); id != "" {
		secret, words := env("AWS_SECRET_ACCESS_KEY"), "AWS_ACCESS_KEY_ID"
		if secret == "" {
			words = "nowhere, because AWS_ACCESS_KEY_ID is set, and AWS_SECRET_ACCESS_KEY is not"
		}
		return credentials.NewStaticV4(id, secret, env("AWS_SESSION_TOKEN")), fixed(words)
	}
	if tokenFile := env("AWS_WEB_IDENTITY_TOKEN_FILE"); tokenFile != "" {
		return credentials.New(&credentials.STSWebIdentity{
			STSEndpoint: cmp.Or(env("AWS_ENDPOINT_URL_STS"), env("AWS_ENDPOINT_URL"), stsEndpoint(region)),
			RoleARN:     env("AWS_ROLE_ARN"),
			// Kubernetes rotates the token, so it is read for each exchange.
			GetWebIDTokenExpiry: func() (*credentials.WebIdentityToken, error) {
				token, err := os.ReadFile(tokenFile)
				return &credentials.WebIdentityToken{Token: strings.TrimSpace(string(token))}, err
			},
		}), fixed("the role in AWS_ROLE_ARN")
	}
	// Given no file, minio merges the two shared ones, and then takes no "[profile NAME]" from that of credentials.
	profile := &watchedProfile{FileAWSCredentials: credentials.FileAWSCredentials{Profile: env("AWS_PROFILE")}}
	chain := []credentials.Provider{profile}
	if file := env("AWS_SHARED_CREDENTIALS_FILE"); file != "" {
		chain = []credentials.Provider{&credentials.FileAWSCredentials{Filename: file, Profile: profile.Profile}, profile}
	}
	switch {
	case config.InstanceMetadata:
		return credentials.NewChainCredentials(append(chain, &credentials.IAM{})), fixed("the AWS profile, or else the metadata service")
	case profile.Profile != "":
		return credentials.NewChainCredentials(chain), profile.describe
	}
	return credentials.NewChainCredentials(chain),
		fixed("the default AWS profile, if there is one; the role of an instance, a task or a Pod Identity needs --lora-instance-metadata")
}

func fixed(words string) func() string { return func() string { return words } }

// watchedProfile remembers what a chain swallows, such as a misspelt name or an expired login.
type watchedProfile struct {
	credentials.FileAWSCredentials
	outcome atomic.Pointer[error]
}

func (p *watchedProfile) RetrieveWithCredContext(from *credentials.CredContext) (credentials.Value, error) {
	value, err := p.FileAWSCredentials.RetrieveWithCredContext(from)
	p.outcome.Store(&err)
	return value, err
}

func (p *watchedProfile) describe() string {
	if err := p.outcome.Load(); err != nil && *err != nil {
		return fmt.Sprintf("nowhere, because of AWS_PROFILE %s: %v", p.Profile, *err)
	}
	return "AWS_PROFILE, whose role_arn, if it has one, is not assumed"
}

func stsEndpoint(region string) string {
	switch {
	case region == "":
		return credentials.DefaultSTSRoleEndpoint
	case strings.HasPrefix(region, "cn-"):
		return "https://sts." + region + ".amazonaws.com.cn"
	}
	return "https://sts." + region + ".amazonaws.com"
}
