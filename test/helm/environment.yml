channels: [conda-forge]
dependencies:
  - docker-compose=5.5
  - etcd=3.4
  - kubernetes-helm=4.2
  - kubernetes-server=1.34
