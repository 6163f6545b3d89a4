# The template on which the e2b-desktop package works. That package starts the display and the desktop itself.
#   aenv build resources/recipes/desktop --name desktop --memory 2G
FROM template://base
USER root
COPY packages.txt /opt/desktop/
# More of Debian's packages, for example: --build-arg PACKAGES='firefox-esr libreoffice'
ARG PACKAGES=""
RUN set -- $(cat /opt/desktop/packages.txt) $PACKAGES && if ! dpkg --status "$@" >/dev/null 2>&1; then \
        apt-get update && \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@" && \
        apt-get clean && rm -rf /var/lib/apt/lists/*; \
    fi
COPY chromium.conf /etc/chromium.d/aenv
COPY keyboards.xml /etc/xdg/xfce4/xfconf/xfce-perchannel-xml/
COPY --chmod=755 startxfce4 /usr/local/bin/
# The package looks for noVNC here, and programs written for E2B launch google-chrome.
RUN ln -s /usr/share/novnc /opt/noVNC && ln -s vnc.html /usr/share/novnc/index.html && \
    ln -s chromium /usr/bin/google-chrome && \
    sed '/^\[Desktop Entry\]/a NoDisplay=true' /usr/share/applications/chromium.desktop >/usr/share/applications/google-chrome.desktop && \
    echo WebBrowser=chromium >/etc/xdg/xfce4/helpers.rc && echo TerminalEmulator=xfce4-terminal >>/etc/xdg/xfce4/helpers.rc && \
    echo FileManager=thunar >>/etc/xdg/xfce4/helpers.rc
# Otherwise the panel asks a question at its first start.
ENV XFCE_PANEL_MIGRATE_DEFAULT=1 NO_AT_BRIDGE=1
USER user
WORKDIR /home/user
