# Run once for each cluster, to make the layer that its hosts have in common. /mnt holds what it installs.
set -eu

for user in alice bob; do
    useradd --create-home --shell /bin/bash "$user"
done

install -m 755 /mnt/standin/gpu-load /usr/local/bin/
install -m 644 /mnt/standin/libnvidia-ml.so.1 /usr/local/lib/
ldconfig

[ ! -e /mnt/product.deb ] || dpkg --force-unsafe-io --install /mnt/product.deb
