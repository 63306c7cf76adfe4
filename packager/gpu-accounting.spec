# A template: formats.py fills in what stands in single braces.

# The staged tree goes in as it is, with no bytecode of the build host's and no rewritten #! lines.
%global __os_install_post %{{nil}}
%global _binary_payload w6.gzdio
%global _buildhost localhost

Name: gpu-accounting
Version: {version}
Release: {release}
Summary: {summary}
# Ours is MIT. The others are those of the libraries in bundled.txt.
License: MIT AND BSD-3-Clause AND PSF-2.0 AND GPL-2.0-only WITH Universal-FOSS-exception-1.0
Packager: {maintainer}
BuildArch: noarch
AutoReqProv: no
Requires: python3 >= 3.9
Requires: coreutils, findutils, gawk, sed
Requires(pre): coreutils, grep
{provides}

%description
{description}

%install
mkdir -p "%{{buildroot}}"
cp -al "%{{staged}}/usr" "%{{buildroot}}/"

%pre
[ "$1" = 1 ] || exit 0
{before_installation}

%posttrans
# In post, the files that only the old version had would still be there.
{activate}

%preun
[ "$1" = 0 ] || exit 0
{before_removal}

%postun
[ "$1" = 0 ] || exit 0
{after_removal}

%files
%defattr(-,root,root,-)
/usr/bin/*
/usr/lib/gpu-accounting
/{data}
%doc /{docs}
%license /usr/share/licenses/gpu-accounting
%doc /usr/share/man/man?/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/*/*
