package lora

import (
	"context"
	"io"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// s3Folder is s3://BUCKET/PREFIX.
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

func (f s3Folder) list(ctx context.Context) (objects []object, err error) {
	err = f.access.do(f.bucket, func(client *s3Client) (err error) {
		objects, err = f.listWith(ctx, client)
		return err
	})
	return objects, err
}

func (f s3Folder) listWith(ctx context.Context, client *s3Client) ([]object, error) {
	var objects []object
	for info := range client.ListObjectsIter(ctx, f.bucket, minio.ListObjectsOptions{Prefix: f.prefix}) {
		if info.Err != nil {
			return nil, info.Err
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

func (f s3Folder) open(ctx context.Context, name string) (body io.ReadCloser, err error) {
	err = f.access.do(f.bucket, func(client *s3Client) (err error) {
		body, _, _, err = client.GetObject(ctx, f.bucket, f.prefix+name, minio.GetObjectOptions{})
		return err
	})
	return body, err
}
