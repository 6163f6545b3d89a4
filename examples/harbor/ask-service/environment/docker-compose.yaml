services:
  main:
    depends_on: [prices]
  prices:
    image: busybox:1
    command: sh -c 'mkdir -p /site; echo 42 >/site/price; exec httpd -f -h /site'
