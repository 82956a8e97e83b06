package lora

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// s3Access makes its client on first use, so that AWS variables meant for another
// program cannot stop a router that reads no bucket.
type s3Access struct {
	client func() (*minio.Core, error)
}

func newS3Access(config SourceConfig) *s3Access {
	return &s3Access{client: sync.OnceValues(func() (*minio.Core, error) { return newS3Client(config) })}
}

func newS3Client(config SourceConfig) (*minio.Core, error) {
	env := config.Env
	options := &minio.Options{Secure: true, MaxRetries: 3, Region: cmp.Or(env("AWS_REGION"), env("AWS_DEFAULT_REGION"))}
	options.Creds = s3Credentials(config, options.Region)
	host := "s3.amazonaws.com"
	if custom := cmp.Or(env("AWS_ENDPOINT_URL_S3"), env("AWS_ENDPOINT_URL"), env("AWS_ENDPOINT")); custom != "" {
		endpoint, err := url.Parse(custom)
		if err != nil || (endpoint.Scheme != "http" && endpoint.Scheme != "https") || strings.Trim(endpoint.Path, "/") != "" {
			return nil, errors.New("the S3 endpoint in AWS_ENDPOINT_URL must be http://HOST[:PORT] or https://HOST[:PORT]")
		}
		host, options.Secure = endpoint.Host, endpoint.Scheme == "https"
		options.Region = cmp.Or(options.Region, s3utils.GetRegionFromURL(*endpoint), "us-east-1")
	}
	return minio.NewCore(host, options)
}

// s3Credentials follows the order of AWS's own tools. With none found, requests go unsigned.
func s3Credentials(config SourceConfig, region string) *credentials.Credentials {
	env := config.Env
	if id := env("AWS_ACCESS_KEY_ID"); id != "" {
		return credentials.NewStaticV4(id, env("AWS_SECRET_ACCESS_KEY"), env("AWS_SESSION_TOKEN"))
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
		})
	}
	chain := []credentials.Provider{
		&credentials.FileAWSCredentials{Filename: env("AWS_SHARED_CREDENTIALS_FILE"), Profile: env("AWS_PROFILE")},
	}
	if config.InstanceMetadata {
		chain = append(chain, &credentials.IAM{})
	}
	return credentials.NewChainCredentials(chain)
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

type s3Folder struct {
	access *s3Access
	bucket string
	prefix string // empty, or ends in a slash so that a/1 does not take in a/10
}

func (a *s3Access) locate(rest string) (folder, error) {
	bucket, prefix, _ := strings.Cut(rest, "/")
	if strings.Contains(bucket, "@") {
		return nil, badURI("an s3:// URI cannot hold credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	if err := s3utils.CheckValidBucketName(bucket); err != nil {
		return nil, badURI("%q is not a bucket: %v", bucket, err)
	}
	if prefix != "" {
		prefix = strings.TrimSuffix(prefix, "/")
		if !plainPath(prefix) {
			return nil, badURI("the prefix of s3://%s has a part that is empty, . or ..", rest)
		}
		prefix += "/"
	}
	return s3Folder{access: a, bucket: bucket, prefix: prefix}, nil
}

func (f s3Folder) list(ctx context.Context) ([]object, error) {
	client, err := f.access.client()
	if err != nil {
		return nil, err
	}
	var objects []object
	for info := range client.ListObjectsIter(ctx, f.bucket, minio.ListObjectsOptions{Prefix: f.prefix}) {
		if info.Err != nil {
			return nil, f.explain(info.Err)
		}
		name, inside := strings.CutPrefix(info.Key, f.prefix)
		switch {
		case inside && name == "" && info.Size == 0: // consoles mark a folder with an empty object
			continue
		case !inside || !plainPath(strings.TrimSuffix(name, "/")):
			return nil, invalid("s3://%s/%s lists the key %q, which is not a plain path inside it", f.bucket, f.prefix, info.Key)
		case len(objects) == maxListed:
			return nil, invalid("s3://%s/%s holds over %d objects; name one adapter's prefix", f.bucket, f.prefix, maxListed)
		}
		objects = append(objects, object{name: name, size: info.Size, stamp: info.ETag})
	}
	return objects, ctx.Err() // the listing ends in silence when ctx does
}

func (f s3Folder) open(ctx context.Context, name string) (io.ReadCloser, error) {
	client, err := f.access.client()
	if err != nil {
		return nil, err
	}
	body, _, _, err := client.GetObject(ctx, f.bucket, f.prefix+name, minio.GetObjectOptions{})
	if err != nil {
		return nil, f.explain(err)
	}
	return body, nil
}

func (f s3Folder) explain(err error) error {
	switch response := minio.ToErrorResponse(err); {
	case response.Code == minio.NoSuchKey:
		return fs.ErrNotExist
	case response.Code == minio.NoSuchBucket:
		return openai.Invalid("source.uri", "the bucket %s does not exist", f.bucket)
	case response.StatusCode == http.StatusForbidden:
		return fmt.Errorf("S3 answered %s; check the AWS credentials, and that they may list and get objects", response.Code)
	}
	return err
}
