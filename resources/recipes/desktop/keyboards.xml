<?xml version="1.0" encoding="UTF-8"?>
<!-- A guest can stand still between a key's press and its release. If keys repeated, that letter would be typed twice. -->
<channel name="keyboards" version="1.0">
  <property name="Default" type="empty">
    <property name="KeyRepeat" type="bool" value="false"/>
  </property>
</channel>
