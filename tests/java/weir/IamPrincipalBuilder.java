package weir;

import org.apache.kafka.common.security.auth.AuthenticationContext;
import org.apache.kafka.common.security.auth.KafkaPrincipal;
import org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder;

/** Builds principals of type IAM, as MSK's IAM listeners do. */
public final class IamPrincipalBuilder extends DefaultKafkaPrincipalBuilder {
    public IamPrincipalBuilder() {
        super(null, null);
    }

    @Override
    public KafkaPrincipal build(AuthenticationContext context) {
        return new KafkaPrincipal("IAM", super.build(context).getName());
    }
}
