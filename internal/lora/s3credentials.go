package lora

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

// s3Credentials follows the order of AWS's own tools, and says in words which source it took.
// With none found, requests go unsigned.
func s3Credentials(config SourceConfig, region string) (_ *credentials.Credentials, source string, _ error) {
	env := config.Env
	if id := env("AWS_ACCESS_KEY_ID"); id != "" {
		secret := env("AWS_SECRET_ACCESS_KEY")
		if secret == "" { // minio would go on unsigned
			return nil, "", errors.New("AWS_ACCESS_KEY_ID is set, and AWS_SECRET_ACCESS_KEY is not")
		}
		return credentials.NewStaticV4(id, secret, env("AWS_SESSION_TOKEN")), "AWS_ACCESS_KEY_ID", nil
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
		}), "the role in AWS_ROLE_ARN", nil
	}
	// minio finds the shared files itself. Given the credentials file by name, it would skip the config file.
	profile := &credentials.FileAWSCredentials{Profile: env("AWS_PROFILE")}
	switch {
	case config.InstanceMetadata:
		return credentials.NewChainCredentials([]credentials.Provider{profile, &credentials.IAM{}}), "the AWS profile, or else the metadata service", nil
	case profile.Profile != "":
		return credentials.New(namedProfile{profile}), "AWS_PROFILE, whose role_arn, if it has one, is not assumed", nil
	}
	return credentials.NewChainCredentials([]credentials.Provider{profile}),
		"the default AWS profile, if there is one; the role of an instance, a task or a Pod Identity needs --lora-instance-metadata", nil
}

// namedProfile fails aloud. In a chain, a misspelt name or an expired login would lead to unsigned requests.
type namedProfile struct {
	*credentials.FileAWSCredentials
}

func (p namedProfile) RetrieveWithCredContext(from *credentials.CredContext) (credentials.Value, error) {
	value, err := p.FileAWSCredentials.RetrieveWithCredContext(from)
	if err != nil {
		return value, fmt.Errorf("AWS_PROFILE %s: %w", p.Profile, err)
	}
	return value, nil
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
