# The template on which the e2b-code-interpreter package's run_code works:
#   aenv build resources/recipes/code-interpreter --name code-interpreter-v1 --probe 49999
FROM template://base
USER root
COPY requirements.txt /opt/code-interpreter/
# More packages, for example: --build-arg PACKAGES='scipy seaborn'
ARG PACKAGES=""
RUN pip install --no-cache-dir --root-user-action ignore --requirement /opt/code-interpreter/requirements.txt $PACKAGES
COPY *.py /opt/code-interpreter/
USER user
WORKDIR /home/user
# What a cell installs can only be imported if its directory was there first. Matplotlib lists the fonts once.
RUN mkdir -p "$(python3 -m site --user-site)" && python3 -c 'import matplotlib.font_manager'
CMD ["python3", "/opt/code-interpreter/server.py"]
